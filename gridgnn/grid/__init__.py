"""The bus-branch model of a grid under the user's own names, its contingencies and its limits."""

from gridgnn.grid.model import Grid

__all__ = ["Grid"]
