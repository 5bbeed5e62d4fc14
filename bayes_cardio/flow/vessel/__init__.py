"""A reduced-order model of a vessel, learned from runs and simulated under new conditions."""
