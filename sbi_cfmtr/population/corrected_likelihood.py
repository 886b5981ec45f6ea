"""A surrogate's likelihood, with a regression of its error for each group."""

import torch
from torch import Tensor

from .likelihood import Likelihood
from .quadratic import compute_monomials, compute_whitening, count_terms

_ELEMENTS_PER_CHUNK = 1 << 20
_RIDGE = 1e-6


class CorrectedLikelihood:
    """`approximation`, times the exponential of a quadratic in each group's θ.

    The quadratic is limited to twice the range of the errors, so that it cannot dominate the tails.

    Args:
        approximation: The surrogate's likelihood.
        theta: Draws from its posterior, (n, G, D).
        errors: The true log likelihoods minus the surrogate's, (n, G), which may be infinite.
    """

    def __init__(self, approximation: Likelihood, theta: Tensor, errors: Tensor) -> None:
        self.solve_count = 0
        self._approximation = approximation
        self._origin = theta.median(0).values
        errors = errors.where(errors.isfinite(), torch.nan)
        errors = (errors - errors.nanmedian(0).values).T
        self._limits = 2 * errors.nan_to_num(0.0).abs().amax(1)
        chunk_size = max(1, _ELEMENTS_PER_CHUNK // (len(theta) * count_terms(theta.shape[2])))
        offsets = (theta - self._origin).transpose(0, 1)
        fits = map(_fit_quadratic_forms, offsets.split(chunk_size), errors.split(chunk_size))
        self._whitening, self._forms = map(torch.cat, zip(*fits, strict=True))

    def __call__(self, theta: Tensor, mask: Tensor) -> Tensor:
        """Implement `Likelihood`."""
        points = (theta - self._origin).transpose(0, 1) @ self._whitening.mT
        terms = torch.cat([torch.ones_like(points[..., :1]), points], 2)
        corrections = (terms @ self._forms * terms).sum(2).T.nan_to_num(0.0)
        return self._approximation(theta, mask) + corrections.clamp(-self._limits, self._limits)


def _fit_quadratic_forms(offsets: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the whitening of `offsets`, (G, n, D), and the forms of the whitened (1, offset)."""
    group_count, count, dim = offsets.shape
    whitening = compute_whitening(offsets)
    features = compute_monomials(offsets @ whitening.mT) * ~errors.isnan()[..., None]
    gram = features.mT @ features
    gram.diagonal(dim1=1, dim2=2).add_(_RIDGE * count)
    coefficients = torch.linalg.solve_ex(gram, features.mT @ errors.nan_to_num(0.0)[..., None])
    forms = offsets.new_zeros(group_count, dim + 1, dim + 1)
    forms[:, *torch.tril_indices(dim + 1, dim + 1)] = coefficients.result[..., 0]
    return whitening, forms
