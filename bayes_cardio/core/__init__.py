"""What every kind of model shares: labelled data, predictive distributions, units and `Model`."""
