"""What the compiler finds out about a graph, before it changes anything."""
