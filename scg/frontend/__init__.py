"""NumPy on nodes, composed from the primitives. Importing these modules registers their handlers."""

from scg.frontend import functions, indexing, special, ufuncs

__all__ = ["functions", "indexing", "special", "ufuncs"]
