"""An adapter for priors that users implement themselves."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


def is_custom(distribution: object) -> bool:
    """Return whether `sample` or `log_prob` of `distribution` is implemented outside torch."""
    methods = (getattr(type(distribution), name, None) for name in ("sample", "log_prob"))
    return not all(
        getattr(method, "__module__", "").startswith("torch.distributions.") for method in methods
    )


def get_declared_support(prior: object) -> constraints.Constraint | None:
    """Return the `support` of a torch distribution, or None if it declares none."""
    try:
        return prior.support if isinstance(prior, Distribution) else None
    except NotImplementedError:
        return None


class CustomPrior(Distribution):
    """A distribution over vectors, from any object that has `sample` and `log_prob`.

    Args:
        original: The user's prior, which need not subclass `Distribution`. It may draw tensors or
            NumPy arrays, of scalars or vectors.
        draw_shape: The shape of one draw of `original`: () or (D,).
    """

    arg_constraints: dict = {}

    def __init__(self, original: Distribution, draw_shape: torch.Size) -> None:
        self.original = original
        self.draw_shape = draw_shape
        super().__init__(event_shape=torch.Size([draw_shape.numel()]), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        support = get_declared_support(self.original) or constraints.real
        return support if support.event_dim else constraints.independent(support, 1)

    @property
    def mean(self) -> Tensor:
        return self._get_moment("mean")

    @property
    def variance(self) -> Tensor:
        return self._get_moment("variance")

    def _get_moment(self, name: str) -> Tensor:
        if not hasattr(self.original, name):
            raise NotImplementedError(f"{type(self.original).__name__} has no `{name}`.")
        return torch.as_tensor(getattr(self.original, name)).reshape(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape)
        draws = torch.as_tensor(self.original.sample(torch.Size([shape.numel()])))
        return draws.reshape(shape + self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        points = value.reshape(-1, *self.draw_shape)
        log_prob = torch.as_tensor(self.original.log_prob(points)).to(value)
        return log_prob.reshape(len(points), -1).sum(1).reshape(value.shape[:-1])
