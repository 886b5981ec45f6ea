"""The terms of a triangular map's polynomial expansion, and their evaluation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .conditional import MAX_DEGREE

#: The roles 0 and 1 are the shift and the log scale. All higher ones are tilts.
AFFINE_ROLE_COUNT = 2


class Term(NamedTuple):
    """The basis function that one coefficient multiplies.

    Attributes:
        component: The index of the map's output that it belongs to.
        role: The quantity that it adds to: 0 is the shift, 1 the log scale, and 2 or more a tilt.
        inputs: The variables of its product, each repeated by its degree: k for t_k, and ~k for
            parameter k.
    """

    component: int
    role: int
    inputs: tuple[int, ...] = ()

    @property
    def is_affine_constant(self) -> bool:
        """Whether it is the constant shift or log scale, which every component has."""
        return self.role < AFFINE_ROLE_COUNT and not self.inputs

    def generate_neighbors(self, *, include_parameters: bool) -> Iterator["Term"]:
        """Yield the terms whose degree is higher by 1, or by 2 in a single variable.

        The latter are needed because a symmetry can make the coefficients of odd degree zero.
        """
        component, role, inputs = self
        earlier_inputs = range(-component if include_parameters else 0, component)
        for increment in (1, 2):
            if role + increment < MAX_DEGREE:
                yield Term(component, role + increment, inputs)
            for index in earlier_inputs if increment == 1 or not inputs else set(inputs):
                if inputs.count(index) + increment <= MAX_DEGREE:
                    yield Term(component, role, tuple(sorted(inputs + (index,) * increment)))


def list_full_basis(dim: int, order: int) -> list[Term]:
    """List all terms of a total degree up to `order`, in which the role counts as a degree."""
    return [
        Term(component, role, inputs)
        for component in range(dim)
        for role in range(order + 1)
        for degree in range(order - role + 1)
        for inputs in combinations_with_replacement(range(component), degree)
    ]


class FeatureMap:
    """An evaluator for the products of polynomials in T terms of one component.

    Attributes:
        roles: The role of each term, (T,).
        is_constant: Flags for the terms without inputs, (T,).
        role_count: The number of roles up to the highest one that is used.
        factors: The sorted (input, degree) pairs that occur in any product.
    """

    def __init__(self, terms: Sequence[Term]) -> None:
        products = [Counter(term.inputs).items() for term in terms]
        self.roles = torch.tensor([term.role for term in terms])
        self.is_constant = torch.tensor([not term.inputs for term in terms])
        self.role_count = max(AFFINE_ROLE_COUNT, int(self.roles.max()) + 1)
        self.factors = sorted({factor for product in products for factor in product})
        # Row 0 of the table of factors is the constant 1, which pads shorter products.
        row_indices = {factor: index for index, factor in enumerate(self.factors, 1)}
        max_length = max(1, *map(len, products))
        padded = [
            [row_indices[factor] for factor in product] + [0] * (max_length - len(product))
            for product in products
        ]
        self._row_indices = torch.tensor(padded).T

    def __call__(
        self, polynomials: Sequence[Tensor | Sequence[Tensor]], template: Tensor
    ) -> Tensor:
        """Return the float32 products at n points, (T, n).

        Args:
            polynomials: For each input, the values of its polynomials from degree 1 on.
            template: Any tensor of shape (n,).
        """
        ones = torch.ones_like(template, dtype=torch.float32)
        table = torch.stack(
            [ones, *(polynomials[index][degree - 1] for index, degree in self.factors)]
        )
        product = table.index_select(0, self._row_indices[0])
        for row_indices in self._row_indices[1:]:
            product = product * table.index_select(0, row_indices)
        return product


def create_feature_maps(terms: Sequence[Term]) -> dict[int, FeatureMap]:
    """Create the feature map of each component that occurs among sorted `terms`."""
    groups = groupby(terms, key=lambda term: term.component)
    return {component: FeatureMap(list(group)) for component, group in groups}
