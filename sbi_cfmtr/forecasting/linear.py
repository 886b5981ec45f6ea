"""Linear regressions of many targets, each with its own regularization."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

#: The candidate penalties of the ridge regression, relative to the number of simulations.
_RIDGE_PENALTIES = (1e-10, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e3)
#: The candidate numbers of regressors of a sparse fit.
_SUBSET_SIZES = (1, 2, 4, 8, 16)
_JITTER = 1e-10


def fit_linear_regression(
    x: Tensor, y: Tensor, validation_x: Tensor, validation_y: Tensor
) -> Tensor:
    """Return for each target the ridge fit or the sparse fit with the lowest validation error.

    A ridge fit suits an effect that many rows share, and a sparse fit suits a Markov process.

    Args:
        x: The regressors, (B, C), on a scale of about 1.
        y: The targets, (B, K).
        validation_x: Held-out regressors.
        validation_y: Their targets.

    Returns:
        The coefficients, (C, K).
    """
    gram = x.T @ x / len(x)
    cross = x.T @ y / len(x)
    is_allowed = torch.ones_like(cross, dtype=torch.bool)
    fits = chain(_generate_ridge_fits(gram, cross), _generate_sparse_fits(gram, cross, is_allowed))
    return _select_best_fits(fits, validation_x, validation_y)


def fit_autoregression(x: Tensor, validation_x: Tensor, start: int) -> Tensor:
    """Regress each column from `start` on the columns before it, as `fit_linear_regression` does.

    Returns:
        The coefficients, (C, C - `start`), which are 0 for a column itself and for later ones.
    """
    gram = x.T @ x / len(x)
    is_earlier = torch.ones_like(gram, dtype=torch.bool).triu(1)[:, start:]
    fits = chain(
        _generate_nested_ridge_fits(gram, start),
        _generate_sparse_fits(gram, gram[:, start:], is_earlier),
    )
    return _select_best_fits(fits, validation_x, validation_x[:, start:])


def _select_best_fits(fits: Iterator[Tensor], validation_x: Tensor, validation_y: Tensor) -> Tensor:
    validation_gram = validation_x.T @ validation_x
    validation_cross = validation_x.T @ validation_y
    best = torch.zeros_like(validation_cross)
    best_errors = torch.zeros_like(validation_cross[0])
    for fit in fits:
        # The sum of squared errors, minus that of zero coefficients.
        errors = (fit * (validation_gram @ fit - 2 * validation_cross)).sum(0)
        best = fit.where(errors < best_errors, best)
        best_errors = errors.fmin(best_errors)
    return best


def _generate_ridge_fits(gram: Tensor, cross: Tensor) -> Iterator[Tensor]:
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    projections = eigenvectors.T @ cross
    for penalty in _RIDGE_PENALTIES:
        yield eigenvectors @ (projections / (eigenvalues[:, None].clamp(min=0) + penalty))


def _generate_nested_ridge_fits(gram: Tensor, start: int) -> Iterator[Tensor]:
    """Yield ridge fits on the earlier columns, which one Cholesky factor gives for all targets."""
    identity = torch.eye(len(gram)).to(gram)
    for penalty in _RIDGE_PENALTIES:
        factor = torch.linalg.cholesky(gram + penalty * identity, upper=True)
        scaled = (identity * factor.diagonal())[:, start:]
        yield -torch.linalg.solve_triangular(factor, scaled, upper=True).triu(1 - start)


def _generate_sparse_fits(gram: Tensor, cross: Tensor, is_allowed: Tensor) -> Iterator[Tensor]:
    """Yield the fits of forward selection, by a pivoted Cholesky factorization for each target."""
    gram = gram + _JITTER * torch.eye(len(gram)).to(gram)
    covariances = cross.T.clone()
    variances = gram.diagonal().expand_as(covariances).clone()
    factors: list[Tensor] = []
    selected = torch.empty(len(covariances), 0, dtype=torch.long)
    for size in range(1, min(_SUBSET_SIZES[-1], len(gram)) + 1):
        variances.clamp_(min=_JITTER)
        gains = (covariances.square() / variances).where(is_allowed.T, -1.0)
        gains.scatter_(1, selected, -2.0)
        pivots = gains.argmax(1, keepdim=True)
        selected = torch.cat([selected, pivots], 1)
        pivot_sds = variances.gather(1, pivots).sqrt()
        explained = sum(factor * factor.gather(1, pivots) for factor in factors)
        factors.append((gram[pivots[:, 0]] - explained) / pivot_sds)
        covariances -= factors[-1] * covariances.gather(1, pivots) / pivot_sds
        variances -= factors[-1].square()
        if size in _SUBSET_SIZES:
            blocks = gram[selected[:, :, None], selected[:, None]]
            coefficients = torch.linalg.solve(blocks, cross.T.gather(1, selected)[..., None])
            fit = torch.zeros_like(covariances).scatter(1, selected, coefficients[..., 0]).T
            yield fit * (size <= is_allowed.sum(0))
