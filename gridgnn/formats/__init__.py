"""Readers of grids, contingency lists and profiles."""

from gridgnn.formats.loading import GridSource, load_grid

__all__ = ["GridSource", "load_grid"]
