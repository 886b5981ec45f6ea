"""The baseline for sparse maps: an independent implementation of a full cubic triangular map."""

from itertools import combinations_with_replacement

import torch
from torch import Tensor

from sbi_cfmtr import Task

STEP_COUNT = 6000
#: The first steps minimize the Kullback-Leibler divergence, and the others the variance diagnostic.
KL_STEP_COUNT = 500
BATCH_SIZE = 512
INITIAL_LEARNING_RATE = 0.02
TOTAL_DECAY = 1e-3
#: The relative learning rate of the terms of each degree.
DEGREE_RATES = (1, 1, 0.1, 0.02)


class FullCubicMap:
    """z_k = Σ c_{αk} He_α(x_1, …, x_k) over all orthonormal Hermite products of degree up to 3."""

    def __init__(self, dim: int) -> None:
        terms = [
            term
            for degree in range(4)
            for term in combinations_with_replacement(range(dim), degree)
        ]
        term_indices = {term: index for index, term in enumerate(terms)}
        # Each term is a product of three factors He_degree(x_i), from a table of 4 D rows.
        factors = [[term.count(index) * dim + index for index in set(term)] for term in terms]
        self._factor_indices = torch.tensor([row + [0] * (3 - len(row)) for row in factors]).T
        last_inputs = torch.tensor([max(term, default=0) for term in terms])
        mask = last_inputs[:, None] <= torch.arange(dim)
        self.coefficient_count = int(mask.sum())
        # The derivative of He_n is √n He_(n-1). So each term below degree 3 is, up to a factor,
        # the derivative in x_k of one parent term.
        derivative_terms = [term for term in terms if len(term) < 3]
        self._parent_indices = torch.tensor(
            [
                [term_indices[tuple(sorted((*term, index)))] for index in range(dim)]
                for term in derivative_terms
            ]
        )
        self._derivative_factors = torch.tensor(
            [[term.count(index) + 1.0 for index in range(dim)] for term in derivative_terms]
        ).sqrt()
        self._rates = torch.tensor([DEGREE_RATES[len(term)] for term in terms])[:, None] * mask
        self._identity_coefficients = torch.zeros(len(terms), dim)
        self._identity_coefficients[1 : dim + 1] = torch.eye(dim)
        self._offsets = torch.zeros(len(terms), dim, requires_grad=True)

    def sample_residuals(self, task: Task, x_o: Tensor, count: int) -> Tensor:
        """Return log posterior - log map, up to a constant, at `count` new draws."""
        x = torch.randn(self._offsets.shape[1], count)
        table = torch.cat([x**0, x, (x**2 - 1) / 2**0.5, (x**3 - 3 * x) / 6**0.5])
        first, second, third = self._factor_indices
        basis = table[first].mul_(table[second]).mul_(table[third]).T
        coefficients = self._identity_coefficients + self._rates * self._offsets
        z = basis @ coefficients
        slope_coefficients = self._derivative_factors * coefficients.gather(0, self._parent_indices)
        slopes = basis[:, : len(slope_coefficients)] @ slope_coefficients
        log_prior_ratio = (x.T**2 - z**2) / 2 + slopes.clamp(min=1e-3).log()
        return task.log_likelihood(task.normalizer.to_theta(z), x_o) + log_prior_ratio.sum(1)

    def fit(self, task: Task, x_o: Tensor) -> None:
        """Minimize the divergence and then the variance, whose gradient is less noisy."""
        optimizer = torch.optim.Adam([self._offsets], betas=(0.9, 0.99))
        for step in range(STEP_COUNT):
            decay = TOTAL_DECAY ** (step / STEP_COUNT)
            optimizer.param_groups[0]["lr"] = INITIAL_LEARNING_RATE * decay
            residuals = self.sample_residuals(task, x_o, BATCH_SIZE)
            loss = -residuals.mean() if step < KL_STEP_COUNT else residuals.var().log()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
