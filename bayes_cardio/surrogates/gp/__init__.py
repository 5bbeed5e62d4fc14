"""The Gaussian process whose kernel sums the `Decay` prior over all polynomial terms."""
