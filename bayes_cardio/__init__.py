"""Uncertainty quantification for cardiovascular simulations, with error bars you can check.

Public names are listed in ``__init__.pyi`` and are imported on first use.
"""

import lazy_loader

from bayes_cardio.io import caches

caches.redirect_unwritable_caches()  # must precede any import of Numba, PyTensor or Matplotlib

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
