"""Surrogates: `fit`, its result `Fit`, and the methods behind them."""
