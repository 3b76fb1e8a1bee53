"""The native back end: fused vector kernels, compiled by LLVM for the host's CPU."""

from scg.backends.native.runtime.program import Native

__all__ = ["Native"]
