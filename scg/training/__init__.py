"""Minimising the expected cost."""
