"""Analyses of models: comparison, validation, sensitivity and uncertainty propagation."""
