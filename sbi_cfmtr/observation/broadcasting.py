"""A check that a noise function treats the sets of a batch independently."""

import re
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import Distribution

from .base import ObservationModel
from .names import NoiseArgumentError

#: The two sizes differ, so that a tensor that is aligned with the wrong axis does not broadcast.
PROBE_SET_COUNT = 7
_PROBE_ROW_COUNT = 5
_MAX_CANDIDATE_COLUMN_COUNT = 8
_LOG_PROB_TOLERANCE = 1e-2
#: torch and NumPy have no exception type for shape errors.
_SHAPE_ERROR_PATTERN = re.compile("shape|size|broadcast|dimension|unpack", re.IGNORECASE)
_INDEXING_HINT = (
    "To give each set its own value of parameter k, index theta as `theta[:, k, None, None]`, "
    "which has shape (sets, 1, 1)."
)


def check_broadcasting(
    noise: ObservationModel, theta: Tensor, examples: Tensor, column_count: int | None
) -> None:
    """Check that `noise` returns the same distribution for a set individually and in a batch.

    Args:
        noise: The noise function. It is called on arbitrary predictions, so no solve is needed.
        theta: Prior draws, (`PROBE_SET_COUNT`, D).
        examples: Designs of the task, (B, N, E).
        column_count: The number of measured columns, if it is known.

    Raises:
        TypeError: If `noise` does not return a distribution.
        ValueError: If its result has the wrong shape, or depends on the other sets.
    """
    rows = examples.flatten(0, 1)
    row_indices = torch.arange(PROBE_SET_COUNT * _PROBE_ROW_COUNT) % len(rows)
    design = rows[row_indices].to(theta.device).unflatten(0, (PROBE_SET_COUNT, _PROBE_ROW_COUNT))
    candidates = [column_count] if column_count else range(1, _MAX_CANDIDATE_COLUMN_COUNT + 1)
    for candidate in candidates:
        shape = torch.Size([PROBE_SET_COUNT, _PROBE_ROW_COUNT, candidate])
        # Values between 0 and 1 are valid as means, rates and probabilities.
        prediction = torch.linspace(0.2, 0.8, shape.numel()).view(shape).to(theta)
        try:
            distribution = noise(prediction[-1:], theta[-1:], design[-1:])
            is_distribution = hasattr(distribution, "log_prob") or hasattr(distribution, "sample")
            expected = _probe_cells(distribution, prediction[-1:]) if is_distribution else None
        except NoiseArgumentError:
            raise
        except Exception:  # It may need another column count, or predictions of another magnitude.
            continue
        if expected is None:
            type_name = type(distribution).__name__
            raise TypeError(f"noise must return a torch distribution, not a {type_name}.")
        if column_count or expected.shape == prediction[-1:].shape:
            _check_batch(noise, prediction, theta, design, expected)
            return


def _probe_cells(distribution: Distribution, prediction: Tensor) -> Tensor:
    """Return the log density of each cell at 1, or a draw if cells have no density."""
    if not getattr(distribution, "event_shape", ()):
        with suppress(NotImplementedError):
            return distribution.log_prob(torch.ones_like(prediction))
    return distribution.sample()


def _check_batch(
    noise: ObservationModel, prediction: Tensor, theta: Tensor, design: Tensor, expected: Tensor
) -> None:
    """Compare the batch with `expected`, the result of `_probe_cells` for only its last set."""
    prefix = (
        f"For a prediction of shape {tuple(prediction.shape)}, (sets, rows, columns), and theta "
        f"of shape {tuple(theta.shape)}, `noise`"
    )
    try:
        actual = _probe_cells(noise(prediction, theta, design), prediction)
    except NoiseArgumentError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        if not _SHAPE_ERROR_PATTERN.search(str(error)):  # A parameter is invalid at some draw.
            return
        raise ValueError(
            f"{prefix} raised {type(error).__name__}: {error}. {_INDEXING_HINT}"
        ) from error
    if actual.shape != prediction.shape:
        raise ValueError(
            f"{prefix} returned measurements of shape {tuple(actual.shape)}. {_INDEXING_HINT}"
        )
    repeated = _probe_cells(noise(prediction[-1:], theta[-1:], design[-1:]), prediction[-1:])
    is_deterministic = torch.allclose(repeated, expected, rtol=0, atol=0, equal_nan=True)
    if is_deterministic and not torch.allclose(
        actual[-1:], expected, rtol=_LOG_PROB_TOLERANCE, atol=_LOG_PROB_TOLERANCE, equal_nan=True
    ):
        raise ValueError(
            f"{prefix} returned a density that depends on the other sets. {_INDEXING_HINT}"
        )
