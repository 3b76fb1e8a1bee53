"""Checks a gradient against a reference, and compares estimators."""
