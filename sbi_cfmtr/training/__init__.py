"""Training data, batch sources, optimizers, the training loop and its checkpoints."""
