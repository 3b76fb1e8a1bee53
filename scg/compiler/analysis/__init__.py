"""What the compiler finds out about a graph. Nothing here changes it."""
