"""From an analysed graph to a program: the surrogate loss, batching, differentiation, simplification."""
