"""Rewrites that keep each sample's value, and make it more accurate or cheaper."""
