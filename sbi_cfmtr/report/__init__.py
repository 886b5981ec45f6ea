"""The analysis of `infer` and `fit`: posteriors, diagnostics, the verdict and the HTML report."""
