"""Detection of a model that was written for one parameter vector instead of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..numerics.errors import emit_warning
from ..numerics.random import seed_globals
from ..numerics.resolution import compute_spacing
from .model_output import BATCHING_HINT, OutputShapeError

#: Each half of a probe batch has one set for each parameter, within these limits.
_MIN_HALF_SIZE = 16
_MAX_HALF_SIZE = 256
#: Outputs agree within the sum of a fraction of their range and a multiple of float32's spacing.
_RANGE_TOLERANCE = 1e-3
_SPACING_TOLERANCE = 16
#: A larger relative dependence on the other sets is not the error of an adaptive solver.
_MIXING_TOLERANCE = 0.02
#: The messages by which torch and NumPy report shapes that do not broadcast.
_BROADCAST_MESSAGES = ("must match the size of tensor", "could not be broadcast")
#: A failure counts as caused by the batch size only if it recurs under this many seeds.
_SEED_COUNT = 8


class BatchAxisError(OutputShapeError):
    """The model broadcasts the batch axis of `theta` against the row axis of the design."""


def check_batching(
    solve: Callable[[Tensor, Tensor], Tensor],
    theta: Tensor,
    design: Tensor,
    values: Tensor,
    *,
    is_stochastic: bool,
) -> bool:
    """Check that a model does not apply the leading rows of `theta` to every set of a batch.

    It uses only parameters at which the model has just succeeded. A correct model costs one
    solve, or five if it is stochastic.

    Args:
        solve: Calls the model on (B, D) parameters and (B, N, E) designs.
        theta: A batch of parameters.
        design: Its designs.
        values: The model's (B, N, V) output for that batch.
        is_stochastic: Whether the model is a stochastic `simulator`.

    Returns:
        Whether the check was possible, for which the batch needs two distinct parameter vectors.

    Raises:
        OutputShapeError: If the model was written for one parameter vector.
    """
    indices = values.isfinite().flatten(1).any(1).nonzero()[:, 0]
    if len(indices) < 2 or torch.equal(theta[indices[0]], theta[indices[-1]]):
        return False
    index_pair = indices[[0, -1]]

    def try_solve(theta_indices: Tensor, design_indices: Tensor) -> Tensor | None:
        try:
            with seed_globals(0), torch.no_grad():
                return solve(theta[theta_indices].detach(), design[design_indices].detach())
        except BatchAxisError:  # A batch with as many sets as rows broadcasts without an error.
            raise
        except Exception:
            return None

    unbatched = try_solve(index_pair[1:], index_pair[1:])
    if unbatched is not None and unbatched.shape[1:] == values.shape[1:]:
        if not is_stochastic and _is_close(unbatched, values[index_pair[1:]].detach()):
            return True
        if not _ignores_trailing_sets(try_solve, index_pair, half_size=1):
            if not is_stochastic:
                _warn_if_sets_are_mixed(unbatched, values[index_pair[1:]].detach())
            return True
    half_size = min(max(_MIN_HALF_SIZE, theta.shape[1]), _MAX_HALF_SIZE)
    if _ignores_trailing_sets(try_solve, index_pair, half_size):
        raise OutputShapeError(
            f"The model computes every set from the first rows of theta. {BATCHING_HINT}"
        )
    return True


def _warn_if_sets_are_mixed(unbatched: Tensor, batched: Tensor) -> None:
    """Compare the output for one set, (1, N, V), in a call of its own and in a batch."""
    difference = (unbatched.to(batched) - batched).nan_to_num(0.0, 0.0, 0.0).abs().max()
    if difference > _MIXING_TOLERANCE * batched.nan_to_num(0.0, 0.0, 0.0).abs().max():
        emit_warning(
            "`forward` gives another output for the same set in another batch, so it is random or "
            "mixes the sets. Check for a sum or mean over the batch axis, and for a (B,) tensor "
            "where (B, 1) is required, as in `theta[:, 0]` for `theta[:, :1]`."
        )


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    finite = expected[expected.isfinite()]
    value_range = finite.max() - finite.min()
    tolerance = _RANGE_TOLERANCE * value_range + _SPACING_TOLERANCE * compute_spacing(finite).max()
    return torch.allclose(
        actual.to(expected), expected, rtol=0, atol=float(tolerance), equal_nan=True
    )


def _ignores_trailing_sets(
    try_solve: Callable[[Tensor, Tensor], Tensor | None], index_pair: Tensor, half_size: int
) -> bool:
    """Return whether the second half of a batch depends only on the θ of the first half.

    Each half repeats one of the two parameter vectors in `index_pair`, under a fixed seed.
    """

    def solve_halves(first: int, second: int) -> Tensor | None:
        theta_indices = index_pair[[first, second]].repeat_interleave(half_size)
        values = try_solve(theta_indices, index_pair[1:].expand(2 * half_size))
        return None if values is None else values[half_size:].nan_to_num(0.0)

    expected = solve_halves(0, 1)
    with_second_changed = solve_halves(0, 0)
    if expected is None or with_second_changed is None:
        return False
    if not torch.equal(with_second_changed, expected):
        return False
    with_first_changed = solve_halves(1, 1)
    return with_first_changed is not None and not torch.equal(with_first_changed, expected)


def diagnose_batching_error(
    error: Exception, model: Callable[[Tensor, Tensor], object], theta: Tensor, design: Tensor
) -> None:
    """Raise an `OutputShapeError` from `error` if the model works only for one set.

    Args:
        error: The model's exception. Only indexing, unpacking and broadcasting are examined.
        model: The user's function.
        theta: The (B, D) parameters for which it raised `error`.
        design: The (B, N, E) designs.
    """

    def is_successful(index: int | list[int], seed: int = 0) -> bool:
        try:
            with seed_globals(seed):
                model(theta[index].clone(), design[index].clone())
        except Exception:
            return False
        return True

    is_broadcasting = any(message in str(error) for message in _BROADCAST_MESSAGES)
    if not (is_broadcasting or isinstance(error, IndexError) or "values to unpack" in str(error)):
        return

    def describe_failure(valid_theta: Tensor) -> str:
        return (
            f"The model raised {type(error).__name__} ({error}) for theta of shape "
            f"{tuple(theta.shape)}, and works for shape {tuple(valid_theta.shape)}. "
            f"{BATCHING_HINT}"
        )

    if not is_successful([0]):
        if is_successful(0):
            raise OutputShapeError(describe_failure(theta[0])) from error
    elif is_broadcasting and len(theta) > 1:
        # Repeating a set that succeeds rules out a failure that only certain parameters cause.
        # The number of copies differs from the row count, since equal sizes would broadcast.
        repeated_indices = [0] * min(len(theta), 3 if design.shape[1] == 2 else 2)
        if all(
            not is_successful(repeated_indices, seed) and is_successful([0], seed)
            for seed in range(_SEED_COUNT)
        ):
            raise BatchAxisError(describe_failure(theta[:1])) from error
