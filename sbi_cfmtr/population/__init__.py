"""Partial pooling: the joint posterior of a population and of its groups."""
