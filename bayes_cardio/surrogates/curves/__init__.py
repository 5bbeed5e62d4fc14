"""Emulators of curves: an embedding in a few coordinates, and a regression of those."""
