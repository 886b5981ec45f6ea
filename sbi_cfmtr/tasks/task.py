"""The public class for inverse problems, with numbered observations and reference posteriors."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from ..numerics.random import derive_seed, seed_globals
from ..problem.inverse_problem import InverseProblem

_OBSERVATION_COUNT = 10


class Task(InverseProblem):
    """An inverse problem whose data are a set of rows, (design..., measured...).

    Pass either `forward` and `noise`, which define a likelihood, or a stochastic `simulator`.
    Models take float32 or float64 tensors. They may return a tensor, a NumPy array, a dictionary of
    columns, or one DataFrame for each set; named columns are matched to `measured_names`. A model
    that raises an exception for one of these dtypes is called only with the other.

    In shapes, B counts sets, N the rows of a set, D parameters, E design columns, V measured
    columns, and F = E + V.

    Args:
        prior: A continuous torch or SciPy distribution, a list of marginals, or a dictionary of
            marginals by parameter name. A number among them is a fixed parameter, and a Dirichlet
            distribution has one parameter for each component.
        forward: The noise-free model, `(B, D), (B, N, E) -> (B, N, V)`, or `(B, N)` if V is 1.
            The value of a row must not depend on the other rows of the design.
        design: Where measurements are taken: a function `(B, N) -> (B, N, E)`, or an (M, E)
            table, such as a DataFrame, from which distinct rows are drawn. None for i.i.d. rows.
            A task that is only fitted to given measurements may omit it and pass `design_names`
            and `measured_names`. Its model is then always called with float64.
        noise: A noise model such as `GaussianNoise`, a function `(prediction, theta)` or
            `(prediction, theta, design)` that returns a distribution with independent cells, or a
            dict with one of those for each of `measured_names`.
        simulator: A stochastic model with the signature of `forward` and no likelihood.
        num_rows: The number of rows in a simulated set, or its range, (minimum, maximum). By
            default it is from 1 to the length of a `design` table, and otherwise from 1 to 20.
        parameter_names: One name for each parameter.
        design_names: One name for each design column.
        measured_names: One name for each measured column.
        categories: The labels of each categorical design column, as in `{"well": ["A", "B"]}`.
            Files and DataFrames hold the labels. Models, tensors and arrays hold their indices.
        constant_design: The names of design columns that are equal in all rows of a set.
        derived: Functions of the parameters by name, each `(B, D) -> (B,)`, also if `vectorized`
            is False. Summaries, reports and ArviZ data list them after the parameters.
        constraint: A function `(B, D) -> (B,)` that flags the allowed θ. The prior is restricted
            to them and renormalized. It must allow at least 0.1% of the prior.
        vectorized: Whether the model takes batches. If False, it maps float64 NumPy arrays,
            `(D,), (N, E) -> (N, V)`, and receives the rows in sorted order. A `forward` receives
            each row once, and a `simulator` also the repeated ones.
        batch_size: The maximum number of parameter vectors in one call of the model.
        any_device: Whether the model is pure torch, and computes on the device of its inputs.
            Otherwise it always receives them on the prior's device.

    Attributes:
        noise: The `noise` argument, or None for a stochastic simulator.
        num_rows: The minimum and maximum number of rows in a set.
        parameter_names: The D parameter names; by default `theta_0`, `theta_1` and so on.
        design_names: The E design column names; by default `design_0` and so on.
        measured_names: The V measured column names. By default they are None until the model's
            first call, and then `x_0` and so on.
        categories: The labels of each categorical design column, as tuples of strings.
        origin: The `name` and `arguments` with which `get_task` built this task, or None.

    Raises:
        ValueError: If neither `forward` and `noise` nor only `simulator` is given, if an argument
            is invalid, or if `noise` mixes the sets of a batch or has an unknown name.
        TypeError: If `noise` is a class, is not callable, or returns no distribution.

    Examples:
        >>> import torch
        >>> from torch.distributions import LogNormal, Uniform
        >>> from sbi_cfmtr import LogNormalNoise, Task
        >>> def predict_concentration(theta, design):
        ...     return theta[:, :1] * torch.exp(-theta[:, 1:] * design[..., 0])
        >>> drug = Task(
        ...     prior=[Uniform(1.0, 50.0), LogNormal(-2.0, 0.5)],
        ...     forward=predict_concentration,
        ...     design=lambda set_count, row_count: 24 * torch.rand(set_count, row_count, 1),
        ...     noise=LogNormalNoise(0.1),
        ...     num_rows=(2, 10),
        ...     parameter_names=["peak", "rate"],
        ...     design_names=["hours"],
        ...     measured_names=["mg_per_l"],
        ... )
        >>> theta, x = drug.get_data(100, seed=0)
        >>> theta.shape, x.shape
        (torch.Size([100, 2]), torch.Size([100, 10, 2]))
    """

    @classmethod
    def from_factory(
        cls, name: str, factory: Callable[..., Self], arguments: Mapping[str, object]
    ) -> Self:
        """Return `factory(**arguments)`, with `name` and `arguments` as its `origin`."""
        task = factory(**arguments)
        # An argument such as a function has no JSON form, so no origin could rebuild the task.
        with suppress(AttributeError):
            serialized = json.dumps(arguments, default=lambda array: array.tolist())
            task.origin = {"name": name, "arguments": json.loads(serialized)}
        return task

    def get_observation(self, index: int) -> Tensor:
        """Return a numbered observation, which is simulated with a fixed seed.

        Args:
            index: The number, from 1 to 10. The row count increases with it, from the minimum
                of `num_rows` to the maximum.

        Returns:
            The set, (N, F).

        Raises:
            ValueError: If `index` is not from 1 to 10.

        Examples:
            >>> task.get_observation(1).shape, task.get_observation(10).shape
            (torch.Size([1, 2]), torch.Size([8, 2]))
        """
        return self._simulate_observation(index)[1]

    def get_true_parameters(self, index: int) -> Tensor:
        """Return the parameters that generated a numbered observation.

        Args:
            index: The number of the observation, from 1 to 10.

        Returns:
            θ, (1, D).

        Raises:
            ValueError: If `index` is not from 1 to 10.
        """
        return self._simulate_observation(index)[0]

    def get_reference_posterior_samples(self, index: int) -> Tensor:
        """Return draws from the exact posterior of a numbered observation.

        The first call runs `sample_reference`, and caches its result on disk.

        Args:
            index: The number of the observation, from 1 to 10.

        Returns:
            Distinct draws, (10000, D).

        Raises:
            ValueError: If `index` is not from 1 to 10, or the task has no likelihood.
        """
        # Imported here, so that defining a task does not load the samplers.
        from ..exact.reference_cache import load_or_sample_reference

        return load_or_sample_reference(self, self.get_observation(index)).samples

    def _simulate_observation(self, index: int) -> tuple[Tensor, Tensor]:
        if index not in range(1, _OBSERVATION_COUNT + 1):
            raise ValueError(f"Observations are numbered 1 to {_OBSERVATION_COUNT}; got {index}.")
        row_count = round(float(torch.linspace(*self.num_rows, _OBSERVATION_COUNT)[index - 1]))
        with seed_globals(derive_seed(_OBSERVATION_COUNT, index)), torch.no_grad():
            theta = self.sample_prior(1)
            return theta, self.simulate(theta, self.sample_design(1, row_count))[0]
