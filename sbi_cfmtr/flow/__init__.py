"""The posterior estimator: a Gaussian head, a velocity field and its solvers."""
