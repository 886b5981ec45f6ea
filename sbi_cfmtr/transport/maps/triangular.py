"""A sparse Knothe-Rosenblatt map between standard normal noise and z.

Component i transforms its noise to t_i, which has a tilted normal distribution, and returns
z_i = shift + exp(log scale) · t_i. The shift, the log scale and each tilt are sums of products of
polynomials. Their inputs are the earlier t, which suit a narrow posterior, and the earlier
parameters, in which a Markov chain is sparse.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...numerics.statistics import compute_standard_log_prob
from .conditional import MAX_DEGREE, TiltedNormal, evaluate_polynomials
from .terms import AFFINE_ROLE_COUNT, FeatureMap, Term, create_feature_maps, list_full_basis

_MAX_LOG_SCALE = 30.0
#: A traced component has this many additional zero tilts, for the gradients of candidate terms.
_CANDIDATE_ROLE_COUNT = 2


class ComponentTrace(NamedTuple):
    """The intermediate values of one component at n points.

    Attributes:
        features: The products of its T terms, (T, n).
        role_values: Its shift, log scale and tilts, (roles, n), which require gradients.
        t: Its standardized value, (n,).
        parameter: Its parameter, on the scale of the prior, (n,).
    """

    features: Tensor
    role_values: Tensor
    t: Tensor
    parameter: Tensor


@dataclass(frozen=True)
class TriangularMap:
    """A triangular map of float64 points, (n, dim). With zero coefficients, it is the identity.

    Attributes:
        terms: The sorted terms, at least one for each component.
        coefficients: One for each term.
        feature_maps: The evaluator of the terms of each component.
        parameter_matrix: The lower triangular linear map from z to the parameters, (dim, dim).
            With None, terms depend on t only.
    """

    terms: tuple[Term, ...]
    coefficients: Tensor
    feature_maps: Mapping[int, FeatureMap]
    parameter_matrix: Tensor | None = None

    @classmethod
    def create_identity(
        cls, dim: int, order: int | None = None, parameter_matrix: Tensor | None = None
    ) -> Self:
        """Create the identity with the full basis of `order`, or for None with one constant shift
        and log scale in each component."""
        if order:
            terms = sorted(list_full_basis(dim, order))
        else:
            terms = [Term(index, role) for index in range(dim) for role in range(AFFINE_ROLE_COUNT)]
        coefficients = torch.zeros(len(terms), dtype=torch.float64)
        return cls(tuple(terms), coefficients, create_feature_maps(terms), parameter_matrix)

    def replace_terms(self, terms: Sequence[Term]) -> Self:
        """Return a map with other `terms`. Existing ones keep their coefficients; others get 0."""
        existing = dict(zip(self.terms, self.coefficients.tolist(), strict=True))
        terms = sorted(terms)
        return replace(
            self,
            terms=tuple(terms),
            coefficients=self.coefficients.new_tensor([existing.get(term, 0.0) for term in terms]),
            feature_maps=create_feature_maps(terms),
        )

    def shift_coefficients(self, step: Tensor) -> Self:
        """Return a map with `step` added to the coefficients."""
        return replace(self, coefficients=self.coefficients + step)

    def transform_points(
        self, points: Tensor, *, to_normal: bool, traces: list[ComponentTrace] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Apply the map, one component after another.

        Args:
            points: z if `to_normal`, and noise otherwise, (n, dim).
            to_normal: Whether to map z to noise, rather than noise to z.
            traces: A list to which the trace of each component is appended.

        Returns:
            The transformed points, (n, dim), and log |d noise / dz|, (n,).
        """
        feature_maps = self.feature_maps.values()
        # Index k holds the polynomials of t_k, and index ~k those of parameter k.
        polynomials: list[Sequence[Tensor]] = [()] * (2 * len(feature_maps))
        factors = (factor for feature_map in feature_maps for factor in feature_map.factors)
        max_degrees = dict(sorted(factors))
        parameters = torch.zeros_like(points.T)
        if self.parameter_matrix is not None and to_normal:
            parameters = self.parameter_matrix @ points.T
        outputs = []
        log_det = torch.zeros_like(points[:, 0])
        term_counts = [len(feature_map.roles) for feature_map in feature_maps]
        coefficient_groups = self.coefficients.split(term_counts)
        components = zip(points.T, feature_maps, coefficient_groups, strict=True)
        for index, (column, feature_map, coefficients) in enumerate(components):
            features = feature_map(polynomials, column)
            role_values = _sum_by_role(feature_map, coefficients, features)
            if traces is not None:
                padding = min(_CANDIDATE_ROLE_COUNT, MAX_DEGREE - len(role_values))
                role_values = pad(role_values, (0, 0, 0, padding)).requires_grad_()
            t, output, log_slope = _transform_component(column, role_values, to_normal=to_normal)
            if self.parameter_matrix is not None and not to_normal:
                parameters[index:].addr_(self.parameter_matrix[index:, index], output)
            for input_index, values in ((index, t), (~index, parameters[index])):
                if max_degree := max_degrees.get(input_index):
                    basis_values = evaluate_polynomials(values.float(), max_degree)
                    polynomials[input_index] = basis_values.unbind()
            outputs.append(output)
            log_det = log_det + log_slope
            if traces is not None:
                parameter = parameters[index].detach()
                traces.append(ComponentTrace(features.detach(), role_values, t.detach(), parameter))
        return torch.stack(outputs, 1), log_det


def _sum_by_role(feature_map: FeatureMap, coefficients: Tensor, features: Tensor) -> Tensor:
    """Return the shift, the log scale and the tilts, (roles, n), from (T, n) `features`."""
    by_role = coefficients * (feature_map.roles == torch.arange(feature_map.role_count)[:, None])
    # The constant shift needs float64 where the posterior is very narrow.
    constants = (by_role * feature_map.is_constant).sum(1, keepdim=True)
    return constants + (by_role * ~feature_map.is_constant).float() @ features


def _transform_component(
    column: Tensor, role_values: Tensor, *, to_normal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return t, the transformed `column`, and log (d noise / dz), (n,) each."""
    shift = role_values[0]
    log_scale = role_values[1].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)
    t = (column - shift) / log_scale.exp() if to_normal else column
    noise = t
    log_slope = -log_scale
    if len(role_values) > AFFINE_ROLE_COUNT:
        tilted = TiltedNormal(role_values[AFFINE_ROLE_COUNT:])
        if to_normal:
            noise, log_density = tilted.to_normal(t)
        else:
            t, log_density = tilted.from_normal(noise)
        log_slope = log_slope + log_density - compute_standard_log_prob(noise[:, None])
    return t, noise if to_normal else shift + log_scale.exp() * t, log_slope
