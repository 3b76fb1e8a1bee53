"""Builds the surrogate loss. Each step keeps the mean of the gradient, and changes its variance."""
