"""What users declare: named nodes, loops and black boxes; and the frozen graph that the compiler takes."""
