"""The analysis, the verdict and the report of a fitted `Population`."""
