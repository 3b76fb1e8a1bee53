"""Runs a surrogate's calls: checks their arguments, keeps the compiled programs, and explains failures."""
