"""Plumbing that knows nothing of graphs: files, locks, arrays as users hold them, and optional imports."""
