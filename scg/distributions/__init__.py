"""Probability distributions, on nodes and on plain arrays."""
