"""Minimises the expected cost: the training loop, optimisers, minibatches and checkpoints."""
