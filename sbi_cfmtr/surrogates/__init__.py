"""Learned models that substitute for simulations."""
