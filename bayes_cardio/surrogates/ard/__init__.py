"""Hierarchical regression with automatic relevance determination (ARD) priors, and its methods.

Every fit imports all modules of this package, so they import PyMC only inside functions.
"""
