"""Atrial action potentials: a solver for populations of cells, biomarkers and emulators."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
