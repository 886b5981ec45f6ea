"""Posteriors in sbi's interface, and the model file."""
