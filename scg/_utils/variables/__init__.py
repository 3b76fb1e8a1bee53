"""Tracks the variables that black boxes read by name, such as globals, which their pickles do not carry to workers."""
