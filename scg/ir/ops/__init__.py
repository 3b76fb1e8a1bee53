"""The primitive operations, each with its NumPy function, derivative, batching rule, range and smoothness."""
