"""Exact answers where the likelihood is known: importance sampling and tempered SMC."""
