"""What runs a program. Each back end takes its results as expressions, and is called with its arguments."""
