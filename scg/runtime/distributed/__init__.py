"""Distributes the samples of a call over the workers of an executor."""
