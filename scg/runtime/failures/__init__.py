"""Explains a call that gave NaN or broke a requirement, by running some of its samples again."""
