"""Bayesian experimental design: the selection of measurements by expected information gain."""
