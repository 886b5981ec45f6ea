"""Stein variational methods, which move a set of interacting particles to the posterior."""
