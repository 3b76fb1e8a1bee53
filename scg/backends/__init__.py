"""What runs a program. A back end is built from the expressions of its results, and called with its arguments.

- `base` is the interface, `Program`.
- `reference` interprets the expressions in NumPy, as they are. The other two are tested against it.
- `native/` compiles them through LLVM, and `jax/` through XLA. Neither imports the other.
- `formulas` traces the scalar formulas that those two inline.
"""
