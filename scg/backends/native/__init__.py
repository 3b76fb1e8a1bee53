"""The native back end: fused vector kernels, compiled by LLVM for the host's CPU.

`lowering` lists the passes, which run in this order:

1. `noise_hoisting` moves random numbers out of long loops, and the compiler's `simplify` follows.
2. `sharding/` splits a long axis, such as the batch, into shards that each run on one thread.
3. `schedule/` fuses operations, orders their loops and assigns buffers. That gives a tree of statements.
4. `kernels/` holds those statements. Each writes its own LLVM IR, with the builders in `codegen/`.

`runtime/` then compiles the IR and calls it. Imports run from `runtime/` through `lowering`, `sharding/`,
`schedule/` and `kernels/` to `codegen/`, and never back.
"""

from scg.backends.native.lowering import lowering_stages
from scg.backends.native.runtime.program import Native

__all__ = ["Native", "lowering_stages"]
