"""Expressions and their primitives: the one representation from the user's line to the back end."""
