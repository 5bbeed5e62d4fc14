"""Inverse inference: the posterior of a model's inputs, given measurements of its outputs."""
