"""NumPy on nodes, composed from the primitives. Importing these modules registers their handlers."""

from scg.frontend import diagonals, functions, indexing, linalg, special, ufuncs

__all__ = ["diagonals", "functions", "indexing", "linalg", "special", "ufuncs"]
