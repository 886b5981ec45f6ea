"""Monte Carlo algorithms on an unnormalized density."""
