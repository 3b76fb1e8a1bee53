"""Builders of LLVM IR, which know nothing of whole programs. Each module builds on those before it.

- `llvm` writes modules, functions and control flow as text, and compiles them.
- `memory` describes buffers and strided views, and gives their addresses.
- `vectors` has the instructions, loads and stores on vectors.
- `vector_math` writes exp, log and the like as arithmetic, and `elementwise` lowers each elementwise primitive.
- `cpython` releases the GIL, and calls back into Python.
"""
