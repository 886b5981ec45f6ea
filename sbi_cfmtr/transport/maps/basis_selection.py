"""Greedy selection of the terms to add to a map."""

import random
from itertools import accumulate

import torch
from torch import Tensor

from ...numerics.random import RandomStream
from .composition import POINTS_PER_CHUNK, ComposedMap
from .conditional import MAX_DEGREE, evaluate_polynomials
from .loss import center_residuals, compute_huber_loss, compute_huber_weights
from .regression import (
    NormalEquations,
    RegressionData,
    build_normal_equations,
    compute_damped_cholesky,
    generate_sensitivities,
)
from .terms import Term, create_feature_maps

_MAX_CANDIDATES = 6000
#: Forward selection compares this many screened candidates for each term that it may add.
_CANDIDATES_PER_TERM = 3
#: The squared z-score above which a term is added.
_MIN_SQUARED_SCORE = 10.0
#: About this fraction of a term's variance must be unexplained by all other terms.
_COLLINEARITY_TOLERANCE = 1e-3

#: The index of a layer, and a term of it.
type _LayerTerm = tuple[int, Term]


def extend_basis(
    q: ComposedMap, data: RegressionData, max_term_count: int, stream: RandomStream
) -> ComposedMap:
    """Add up to `max_term_count` neighbors of the terms of `q`, with zero coefficients: those
    that reduce the loss on `data` most significantly."""
    candidates = _list_candidates(q)
    with stream.as_global():
        candidates = sorted(random.sample(candidates, min(len(candidates), _MAX_CANDIDATES)))
    if not candidates:
        return q
    residuals = data.compute_residuals(q)
    scores = _compute_scores(q, data.coordinates, residuals, candidates)
    significant_count = int((scores > _MIN_SQUARED_SCORE / 2).sum())
    best_indices = scores.topk(min(_CANDIDATES_PER_TERM * max_term_count, significant_count))[1]
    if not len(best_indices):
        return q
    screened = {candidates[index] for index in best_indices.tolist()}
    trial = _add_terms(q, list(screened))
    terms = [(index, term) for index, layer in enumerate(trial.layers) for term in layer.terms]
    selected_indices = _select_forward(
        build_normal_equations(trial, data.coordinates, residuals),
        [index for index, term in enumerate(terms) if term in screened],
        max_term_count,
        min_gain=_MIN_SQUARED_SCORE * 2 * compute_huber_loss(residuals),
    )
    return _add_terms(q, [terms[index] for index in selected_indices])


def _list_candidates(q: ComposedMap) -> list[_LayerTerm]:
    """List the neighbors of each layer's terms that the layer does not have, in sorted order."""
    candidates = []
    for index, layer in enumerate(q.layers):
        include_parameters = layer.parameter_matrix is not None
        neighbors = {
            neighbor
            for term in layer.terms
            for neighbor in term.generate_neighbors(include_parameters=include_parameters)
        }
        candidates += [(index, term) for term in sorted(neighbors - set(layer.terms))]
    return candidates


def _get_layer_terms(terms: list[_LayerTerm], layer_index: int) -> list[Term]:
    return [term for index, term in terms if index == layer_index]


def _add_terms(q: ComposedMap, terms: list[_LayerTerm]) -> ComposedMap:
    return q.replace_layers(
        [
            layer.replace_terms([*layer.terms, *_get_layer_terms(terms, index)])
            for index, layer in enumerate(q.layers)
        ]
    )


def _select_forward(
    equations: NormalEquations, new_indices: list[int], max_count: int, min_gain: float
) -> list[int]:
    """Select among the coefficients at `new_indices`, one at a time, by the reduction of the sum
    of squares given all existing and previously selected coefficients."""
    existing_indices = sorted(set(range(len(equations.right_side))) - set(new_indices))
    augmented = torch.cat([equations.matrix[:, new_indices], equations.right_side[:, None]], 1)
    cholesky = compute_damped_cholesky(
        equations.matrix[existing_indices][:, existing_indices], _COLLINEARITY_TOLERANCE
    )
    explained = torch.linalg.solve_triangular(cholesky, augmented[existing_indices], upper=False)
    # The Schur complement of the existing coefficients. Its last column is the right side.
    complement = augmented[new_indices] - explained[:, :-1].T @ explained
    selected_indices = []
    for _ in range(max_count):
        pivots = complement.diagonal().clamp(min=0) + _COLLINEARITY_TOLERANCE
        gain, index = (complement[:, -1].square() / pivots).max(0)
        if not gain > min_gain:
            break
        selected_indices.append(new_indices[index])
        update = torch.outer(complement[:, index], complement[index]) / pivots[index]
        complement = complement - update
        complement[index] = 0
    return selected_indices


def _compute_scores(
    q: ComposedMap, coordinates: Tensor, residuals: Tensor, candidates: list[_LayerTerm]
) -> Tensor:
    """Compute the squared z-score of the loss gradient in each of the sorted `candidates`."""
    # The traces of all layers form one list, in which each layer starts at its offset.
    offsets = accumulate((len(layer.feature_maps) for layer in q.layers[:-1]), initial=0)
    groups = [
        (offset, component, feature_map)
        for index, offset in enumerate(offsets)
        for component, feature_map in create_feature_maps(
            _get_layer_terms(candidates, index)
        ).items()
    ]
    deviations = center_residuals(residuals)
    influences = deviations * compute_huber_weights(deviations)
    influences = (influences - influences.mean()).float()
    # For each candidate: its regressor's products with the influences, and with itself.
    sums = influences.new_zeros(2, len(candidates))
    for (traces, gradients), chunk in zip(
        generate_sensitivities(q, coordinates), influences.split(POINTS_PER_CHUNK), strict=True
    ):
        inputs = [trace.t for trace in traces]
        if q.layers[0].parameter_matrix is not None:  # Such a layer is the only one.
            inputs += [trace.parameter for trace in reversed(traces)]
        polynomials = [evaluate_polynomials(values.float(), MAX_DEGREE) for values in inputs]
        products = []
        for offset, component, feature_map in groups:
            regressors = feature_map(polynomials[offset:], chunk)
            regressors.mul_(gradients[offset + component][feature_map.roles])
            products.append(torch.stack([regressors @ chunk, regressors.square().sum(1)]))
        sums += torch.cat(products, 1)
    return (sums[0].square() / sums[1] / influences.var()).nan_to_num(0.0, 0.0)
