"""Observation models: the distribution of measurements given a prediction.

A new model subclasses `ObservationModel`, or `NonNegativeModel`, and implements `__call__`.
"""
