"""NumPy on nodes, composed from the primitives. Importing these modules registers their handlers."""

from scg.frontend import (  # noqa: F401
    diagonals,
    einsum,
    functions,
    indexing,
    interpolation,
    joining,
    linalg,
    norms,
    padding,
    products,
    reductions,
    running,
    shapes,
    sorting,
    special,
    statistics,
    ufuncs,
)
