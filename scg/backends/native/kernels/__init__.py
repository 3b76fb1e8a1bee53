"""The statements that a schedule is made of. Each knows its buffers and its cost, and emits its own LLVM IR.

- `statements` has the interface, and blocks, loops, fills and calls back to NumPy.
- A fused kernel takes its loop order from `loop_order`. `loop_nest` then chooses its vector width and blocking, `fused`
  splits it into chunks for threads, and `nest_emitter` writes it.
- `gemm` and `sparse_gemm` multiply matrices with the `microkernels`.
- `transpose` copies an array into another order, and `noise` fills one with random numbers.
"""
