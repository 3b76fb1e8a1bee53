"""Hands a surrogate to autograd and to JAX."""
