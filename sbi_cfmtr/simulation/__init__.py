"""Reproducible simulation, simulation stores, and checks of a user's model."""
