"""Forecasts of a stochastic simulator, conditional on the rows that were already measured."""
