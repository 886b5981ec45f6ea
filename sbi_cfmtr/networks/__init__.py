"""Neural network layers, the set transformer, and the interface of a trainable model."""
