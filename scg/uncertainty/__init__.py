"""Standard errors of a gradient, and the signs that they cannot be believed."""
