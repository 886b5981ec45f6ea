"""Diagnostics of a posterior: calibration, misspecification, prior conflict, and ArviZ export."""
