"""The error that a network causes in a population's posterior, estimated from simulated groups.

Under an exact likelihood, a group's score has mean 0, and its variance equals the mean curvature.
The deviations from both identities add over the groups. They give the bias of the posterior and,
by the sandwich formula, the error of its width.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.sets import Sets
from ..numerics.random import RandomStream
from ..posteriors.set_posterior import SetPosterior
from ..problem.forward_model import MAX_ROWS_PER_CALL
from ..problem.inverse_problem import InverseProblem
from ..problem.predictive import create_predictive
from .bounded_normal import BoundedNormal
from .gaussian_mixtures import invert_root
from .hierarchy import Hierarchy, PopulationParameters
from .network_likelihood import NetworkLikelihood
from .study import Study

#: With R replicates of each group, the standard error of the bias is about 1 / sqrt(R) sds.
_REPLICATES_PER_ROUND = 25
_MIN_SIMULATIONS_PER_ROUND = 400
_ROUND_COUNT = 4
_MAX_CHUNK_SIZE = 512
_MAX_FAILED_FRACTION = 0.1
_PARTICLE_COUNT = 48
#: The step of the finite differences, in posterior sds.
_STEP_SIZE = 0.1
#: Scales the precision of the network's draws, so that the particles' proposal is wider.
_PROPOSAL_PRECISION_FACTOR = 0.7


class NetworkError(NamedTuple):
    """The errors of the posterior of each of a population's P coordinates, all (P,).

    Attributes:
        bias: The error of its mean, in posterior sds.
        bias_error: The standard error of `bias`.
        variance_ratio: The variance that it should have, over its own.
        variance_ratio_error: The standard error of `variance_ratio`.
        gradient: The gradient of the error of the log posterior, which causes `bias`.
        simulation_count: The number of simulated groups.
    """

    bias: Tensor
    bias_error: Tensor
    variance_ratio: Tensor
    variance_ratio_error: Tensor
    gradient: Tensor
    simulation_count: int


def estimate_network_error(
    hierarchy: Hierarchy, study: Study, posterior: SetPosterior, z: Tensor, stream: RandomStream
) -> Iterator[NetworkError]:
    """Yield estimates from a growing number of groups, simulated at the designs of `study`.

    Args:
        hierarchy: The prior.
        study: The observed groups.
        posterior: The network.
        z: Posterior draws of the population's coordinates, (S, P).
        stream: The source of random numbers.

    Raises:
        ValueError: If the simulator fails for many groups.
    """
    covariance = torch.atleast_2d(z.T.cov())
    # A score along row i of this matrix is the shift of coordinate i, in its sds.
    directions = covariance / covariance.diagonal().sqrt()[:, None]
    center = z[((z - z.mean(0)) @ invert_root(covariance).T).norm(dim=1).argmin()]
    steps = _STEP_SIZE * directions
    points = torch.cat([center[None], center + steps, center - steps])
    parameters = [hierarchy.to_parameters(point[None]) for point in points]
    group_count = len(study.groups)
    replicate_count = max(
        _REPLICATES_PER_ROUND, math.ceil(_MIN_SIMULATIONS_PER_ROUND / group_count)
    )
    order = torch.randperm(group_count, generator=stream.generator).repeat(replicate_count)
    chunks = order.tensor_split(math.ceil(len(order) / _MAX_CHUNK_SIZE))
    results = []
    for number, indices in enumerate(_ROUND_COUNT * chunks, 1):
        results.append(_simulate_ratios(hierarchy, study, indices, posterior, parameters, stream))
        if number.bit_count() == 1 or number % len(chunks) == 0:
            ratios, effects = map(torch.cat, zip(*results, strict=True))
            yield _summarize_ratios(ratios, effects, directions, group_count)


def _simulate_ratios(
    hierarchy: Hierarchy,
    study: Study,
    indices: Tensor,
    posterior: SetPosterior,
    parameters: list[PopulationParameters],
    stream: RandomStream,
) -> tuple[Tensor, Tensor]:
    """Simulate M replicates of the groups `indices` under the first of `parameters`.

    Returns:
        Their marginal likelihoods under each of the other `parameters`, relative to the first,
        (M, 2 P), and their standardized effects, (M, K).
    """
    shape = (len(hierarchy.bounds), _PARTICLE_COUNT, len(indices))
    noise = torch.randn(shape, generator=stream.generator, dtype=torch.float64)
    covariates = study.covariates[indices]
    centers = hierarchy.compute_centers(parameters[0], covariates)
    prior = BoundedNormal(
        centers, hierarchy.compute_precision(parameters[0]), None, hierarchy.bounds
    )
    values, _ = prior.from_normal(noise[:, :1])
    theta = hierarchy.to_group_theta(parameters[0].typical, values)[0]
    template = Sets.from_padded(study.sets.to_padded(indices))
    sets, is_valid = _simulate_groups(hierarchy.population.task, template, theta, stream)
    likelihood = NetworkLikelihood(posterior, sets, stream)
    estimator = _MarginalLikelihoodEstimator(hierarchy, covariates[is_valid], likelihood)
    noise = noise[..., is_valid]
    effects = noise[:, 0].T.clone()
    # With the true values as a particle, both identities hold for any number of particles.
    noise[:, :1], _ = estimator.create_densities(parameters[0])[1].to_normal(values[..., is_valid])
    log_marginals = torch.stack([estimator.estimate_log(point, noise) for point in parameters], 1)
    ratios = (log_marginals[:, 1:] - log_marginals[:, :1]).exp()
    is_finite = ratios.isfinite().all(1)
    return ratios[is_finite], effects[is_finite]


def _simulate_groups(
    task: InverseProblem, template: Sets, theta: Tensor, stream: RandomStream
) -> tuple[Sets, Tensor]:
    """Simulate the designs and missing cells of `template`. Return and flag the valid sets."""
    rows = template.to_padded()
    is_valid = torch.zeros(len(template), dtype=torch.bool)
    for indices, batch in template.batch_by_row_count(MAX_ROWS_PER_CALL, len(template)):
        design, measured = task.schema.split_rows(batch)
        simulated = create_predictive(task, theta[indices], design, stream).sample().to(rows)
        is_valid[indices] = (simulated.isfinite() | measured.isnan()).all((1, 2))
        simulated = simulated.masked_fill(measured.isnan(), torch.nan)
        rows[indices, : batch.shape[1]] = torch.cat([design, simulated], 2)
    if (failed_fraction := 1 - is_valid.double().mean()) > _MAX_FAILED_FRACTION:
        raise ValueError(
            f"The network's error cannot be checked: the simulator fails for {failed_fraction:.0%} "
            "of the groups that are drawn from the fitted population. Restrict the task's prior to "
            "the parameters for which it works."
        )
    return Sets.from_padded(rows[is_valid]), is_valid


class _MarginalLikelihoodEstimator:
    """Integrates the values of M groups out of `likelihood`, by importance sampling.

    The proposal is the population's distribution times a normal approximation of the network's
    draws given the shared parameters. For fixed noise, the estimate is smooth in the population.
    """

    def __init__(
        self, hierarchy: Hierarchy, covariates: Tensor, likelihood: NetworkLikelihood
    ) -> None:
        self._hierarchy = hierarchy
        self._covariates = covariates
        self._likelihood = likelihood
        population = hierarchy.population
        normalizer = likelihood.posterior.normalizer
        self._is_shared = ~normalizer.is_auxiliary
        self._is_shared[population.varying_indices] = False
        values = hierarchy.to_values(normalizer.to_theta(likelihood.draws).flatten(0, 1))
        values = values.T.unflatten(0, likelihood.draws.shape[:2])
        # The network's prior may allow negative values of a parameter on the log scale.
        values = values.where(values.isfinite(), values.nanmedian(1, keepdim=True).values)
        values = values.nan_to_num(0.0, 0.0, 0.0)
        features = self._compute_features(likelihood.draws)
        self._slopes = torch.linalg.solve(features.mT @ features, features.mT @ values)
        residuals = values - features @ self._slopes
        inverse_root = invert_root(residuals.mT @ residuals / residuals.shape[1])
        self._precision = _PROPOSAL_PRECISION_FACTOR * inverse_root.mT @ inverse_root

    def _compute_features(self, z: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(z[..., :1]), z[..., self._is_shared]], -1)

    def create_densities(
        self, parameters: PopulationParameters
    ) -> tuple[BoundedNormal, BoundedNormal]:
        """Return the prior and the proposal of the values, for one draw of `parameters`."""
        hierarchy = self._hierarchy
        centers = hierarchy.compute_centers(parameters, self._covariates)
        precision = hierarchy.compute_precision(parameters)
        features = self._compute_features(self._likelihood.to_normal(parameters.typical))
        offsets = features @ self._slopes - centers.permute(2, 1, 0)
        proposal = BoundedNormal(
            centers,
            precision + self._precision.permute(1, 2, 0)[:, :, None],
            (offsets @ self._precision).permute(2, 1, 0),
            hierarchy.bounds,
        )
        return BoundedNormal(centers, precision, None, hierarchy.bounds), proposal

    def estimate_log(self, parameters: PopulationParameters, noise: Tensor) -> Tensor:
        """Return the log marginal likelihoods up to a constant, (M,), from (K, n, M) `noise`."""
        prior, proposal = self.create_densities(parameters)
        values, log_proposal = proposal.from_normal(noise)
        typical = parameters.typical.expand(noise.shape[1], -1)
        is_inside = log_proposal.isfinite()
        log_likelihood = self._likelihood(
            self._hierarchy.to_group_theta(typical, values), is_inside
        )
        log_weights = prior.compute_log_prob(values) + log_likelihood - log_proposal
        return log_weights.where(is_inside, -torch.inf).logsumexp(0)


def _summarize_ratios(
    ratios: Tensor, effects: Tensor, directions: Tensor, group_count: int
) -> NetworkError:
    """Convert the results of `_simulate_ratios` to the errors for `group_count` groups."""
    upper, lower = ratios.chunk(2, 1)
    scores = (upper - lower) / (2 * _STEP_SIZE)
    # The second derivative of the likelihood over the likelihood is score² minus curvature.
    excess = (upper + lower - 2) / _STEP_SIZE**2
    mean_score, score_error = _estimate_mean(scores, effects)
    mean_excess, excess_error = _estimate_mean(excess, effects)
    # Where the posterior is not normal, the local curvature may exceed its precision.
    scale = group_count / (group_count * (scores.square() - excess).mean(0)).clamp(min=1)
    bias = group_count * mean_score
    return NetworkError(
        bias,
        group_count * score_error,
        1 + scale * (mean_excess - mean_score.square()),
        scale * excess_error,
        torch.linalg.solve(directions, bias),
        len(ratios),
    )


def _estimate_mean(values: Tensor, effects: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of (M, P) `values` and its standard error, with control variates.

    These are Hermite polynomials of the standard normal `effects`, (M, K), whose means are 0.
    """
    features = torch.cat([torch.ones_like(effects[:, :1]), effects, effects.square() - 1], 1)
    coefficients = torch.linalg.solve(features.T @ features, features.T @ values)
    residual_sd = (values - features @ coefficients).std(0, correction=features.shape[1])
    return coefficients[0], residual_sd / math.sqrt(len(values))
