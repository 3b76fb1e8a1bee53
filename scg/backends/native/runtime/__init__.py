"""Compiles a lowered program and calls it.

`program` has `Native`, which sets up each call's memory and answers its calls back to NumPy. For each call, `autotuner`
says whether to use the `thread_pool`. `blas` limits LAPACK's threads during a factorisation.
"""
