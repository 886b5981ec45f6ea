"""The composition of a prior, a forward model, a design sampler and an observation model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..data.categories import parse_categories
from ..data.names import resolve_names
from ..data.parsing import parse_design, parse_named_columns, parse_theta
from ..data.schema import Schema
from ..data.sets import Sets
from ..numerics.aliases import ArrayLike, PriorLike, SetLike
from ..numerics.precision import disable_autocast, disable_inference_mode
from ..numerics.random import RandomStream, seed_globals
from ..numerics.resolution import compute_median_and_spread
from ..numerics.validation import parse_count
from ..observation.base import ObservationModel
from ..observation.broadcasting import PROBE_SET_COUNT, check_broadcasting
from ..observation.columns import NoiseLike, bind_noise
from ..observation.inspection import find_limits
from ..observation.names import TaskNames
from ..priors import (
    Constraint,
    Normalizer,
    parse_named_prior,
)
from ..sbi_compat.devices import infer_tensor_device
from .derived import DerivedFunction, parse_derived
from .design_columns import DesignColumns
from .design_sampler import DesignSampler
from .design_source import DesignLike, create_design_source, resolve_row_count_range
from .dtype_selection import DtypeSelection, DtypeSelector, SolveFunction
from .forward_model import MAX_ROWS_PER_CALL, BatchedModel, ForwardModel, ModelFunction
from .measurements import MeasurementValidator
from .model_output import OutputShapeError

_MAX_BATCH_SIZE = 10**18


class InverseProblem:
    """An inverse problem whose data are a set of rows, (design..., measured...).

    Its public subclass `Task` documents the arguments and the attributes. Methods that sample
    use the global generators, as do the user's functions that they call.
    """

    origin: dict[str, Any] | None = None

    def __init__(
        self,
        prior: PriorLike,
        forward: ModelFunction | None = None,
        design: DesignLike = None,
        noise: NoiseLike | None = None,
        *,
        simulator: ModelFunction | None = None,
        num_rows: int | Sequence[int] | None = None,
        parameter_names: Sequence[str] | None = None,
        design_names: Sequence[str] | None = None,
        measured_names: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[object]] | None = None,
        constant_design: Sequence[str] = (),
        constraint: Constraint | None = None,
        derived: Mapping[str, DerivedFunction] | None = None,
        vectorized: bool = True,
        batch_size: int = 4096,
        any_device: bool = False,
    ) -> None:
        model_function = _select_model_function(forward, noise, simulator)
        is_stochastic = noise is None
        self.batch_size = parse_count(batch_size, "batch_size", 1, _MAX_BATCH_SIZE)
        self.any_device = any_device
        self.categories = parse_categories(categories, design_names)
        design_source = create_design_source(design, design_names, self.categories)
        self.num_rows = resolve_row_count_range(num_rows, design_source)
        if design is None and design_names and measured_names is None:
            raise ValueError("A task with `design_names` and no `design` needs `measured_names`.")
        # `find_generators` seeds a user's generators in breadth-first order of the attributes.
        # Stored simulations therefore depend on the order and depth of the next four attributes.
        self._prior, self.parameter_names = parse_named_prior(prior, parameter_names, constraint)
        self._model_function = model_function  # Only `find_generators` reads it.
        self.design_sampler = DesignSampler(
            design_source, *self.num_rows, is_stochastic=is_stochastic
        )
        self.noise = noise
        self.forward_model: ForwardModel = BatchedModel(
            model_function,
            measured_names,
            is_stochastic=is_stochastic,
            is_vectorized=vectorized,
            batch_size=self.batch_size,
            device=None if any_device else infer_tensor_device(self._prior) or "cpu",
        )
        self.normalizer = _create_normalizer(self._prior, self.parameter_names)
        self._design_columns = DesignColumns.from_sampler(
            self.design_sampler, design_names, self.categories
        )
        self.design_names = self._design_columns.names
        self.measured_names = None if measured_names is None else tuple(measured_names)
        self._constant_design_names = tuple(constant_design)
        self._dtype_selection: DtypeSelection | None = None
        names = TaskNames(self.parameter_names, self.design_names, self.measured_names)
        self._observation_model = None if noise is None else bind_noise(noise, names)
        self.derived_quantities = parse_derived(derived, self.parameter_names)
        self._check_noise_broadcasting(len(self.measured_names or ()) or None)

    @cached_property
    def schema(self) -> Schema:
        """The names of parameters and columns. Without `measured_names`, it may cost a solve."""
        if self.measured_names is None:
            self.get_data(1, seed=0)
        limits = {}
        if self.has_likelihood:
            limits = find_limits(
                self.observation_model, self.measured_names or (), *self._noise_probe
            )
        return Schema(
            self.parameter_names,
            self.design_names,
            self.measured_names or (),
            self._constant_design_names,
            limits=limits,
            categories=self.categories,
        )

    @property
    def has_likelihood(self) -> bool:
        """Whether the task has `forward` and `noise`, rather than a stochastic `simulator`."""
        return self.noise is not None

    @property
    def observation_model(self) -> ObservationModel:
        """The distribution of the measurements, for a task that has a likelihood."""
        self.check_likelihood()
        assert self._observation_model is not None
        return self._observation_model

    @property
    def pool_size(self) -> int:
        """The number of design rows at which `from_task` evaluates each parameter vector."""
        return self.design_sampler.pool_size

    @property
    def solve_count(self) -> int:
        """The number of parameter vectors that the model has evaluated in this process."""
        return self.forward_model.solve_count

    @property
    def accepts_float64(self) -> bool:
        """Whether the model works with float64 inputs. The first access costs a few solves."""
        return self.select_dtype().accepts_float64

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of simulations. The first access costs a few solves.

        It is float32, unless that does not resolve the prior, the designs, or the predictions
        against the noise.

        Raises:
            ValueError: If the task needs float64, and the model cannot compute in it.
        """
        selection = self.select_dtype()
        if selection.error_message:
            raise ValueError(selection.error_message)
        return selection.dtype

    def get_prior(self) -> Distribution:
        """Return the prior.

        Returns:
            One distribution over vectors of D parameters, also if the task was given marginals.
        """
        return self._prior

    def get_simulator(self) -> Callable[[Tensor], Tensor]:
        """Return the simulator for sbi's `simulate_for_sbi`.

        Returns:
            `simulate`, which maps θ, (B, D), to NaN-padded sets, (B, N, F).
        """
        return self.simulate

    def get_data(self, num_simulations: int, seed: int | None = None) -> tuple[Tensor, Tensor]:
        """Sample parameters from the prior, and simulate one set for each.

        Args:
            num_simulations: The number of simulations, B.
            seed: The random seed. None uses the global generators.

        Returns:
            θ, (B, D), and the sets, (B, N, F), padded with NaN to the maximum of `num_rows`.

        Examples:
            >>> theta, x = task.get_data(5, seed=0)
            >>> theta.shape, x.shape
            (torch.Size([5, 1]), torch.Size([5, 8, 2]))
        """
        with seed_globals(seed), torch.no_grad():
            theta = self.sample_prior(num_simulations)
            return theta, self.simulate(theta)

    def sample_prior(self, count: int, dtype: torch.dtype | None = None) -> Tensor:
        """Sample parameters from the prior.

        Args:
            count: The number of draws.
            dtype: The dtype and resolution of the draws; by default the task's.

        Returns:
            θ, (count, D).
        """
        dtype = dtype or self.dtype
        if dtype == torch.float64:
            return self.normalizer.sample_theta(count, RandomStream(None))
        return self._prior.sample(torch.Size([count])).to(dtype)

    def sample_design(self, num_sets: int, num_rows: int) -> Tensor:
        """Sample random designs.

        Args:
            num_sets: The number of sets, B.
            num_rows: The number of rows in each set, N.

        Returns:
            The designs, (B, N, E).
        """
        design = self.design_sampler.sample(num_sets, num_rows, RandomStream(None))
        return design if design.dtype == torch.float32 else design.to(self.dtype)

    def forward(self, theta: ArrayLike, design: ArrayLike) -> Tensor:
        """Compute the noise-free predictions.

        Args:
            theta: The parameters, (B, D) or (D,).
            design: One design for each θ, (B, N, E), or one for all, (N, E).

        Returns:
            The predictions, (B, N, V), with NaN where the model fails.

        Raises:
            ValueError: If the task has no likelihood, a shape is wrong, or float32 has rounded
                `design`.

        Examples:
            >>> task.forward([[0.5]], [[0.2], [1.0]]).round(decimals=3)
            tensor([[[0.5050],
                     [0.3500]]])
        """
        self.check_likelihood()
        theta = self.parse_theta(theta)
        return self.evaluate_model(theta, self._parse_design(design, theta))

    def simulate(self, theta: ArrayLike, design: ArrayLike | None = None) -> Tensor:
        """Simulate one set for each parameter vector.

        Args:
            theta: The parameters, (B, D) or (D,).
            design: One design for each θ, (B, N, E), or one for all, (N, E). With None, each set
                gets a random design with a random number of rows, and is padded with NaN.

        Returns:
            The sets, (B, N, F). Measured cells are NaN where the model fails.

        Raises:
            ValueError: If a shape is wrong, or float32 has rounded `design`.

        Examples:
            >>> task.simulate([[0.3], [0.6]], design=[[0.1], [0.5], [0.9]]).shape
            torch.Size([2, 3, 2])
        """
        theta = self.parse_theta(theta)
        if design is None:
            return self.design_sampler.simulate_sets(self.simulate, theta, RandomStream(None))
        design = self._parse_design(design, theta)
        measured = self.sample_measurements(self.evaluate_model(theta, design), theta, design)
        return torch.cat([design, measured], -1)

    def log_likelihood(self, theta: ArrayLike, x_o: SetLike) -> Tensor:
        """Compute log p(x_o | θ).

        It computes in float64 if `theta` is a float64 tensor or array, or if the task needs it,
        and otherwise in float32.

        Args:
            theta: The parameters, (B, D) or (D,).
            x_o: One set, (N, F). Missing values are excluded from the likelihood.

        Returns:
            The log likelihoods, (B,), with -inf where the model fails.

        Raises:
            ValueError: If the task has no likelihood, `x_o` is invalid, or a measurement is
                impossible for all parameters.

        Examples:
            >>> log_likelihood = task.log_likelihood([[0.5], [0.51]], [[0.2, 0.505]])
            >>> [round(value, 1) for value in log_likelihood.tolist()]
            [3.7, 3.2]
        """
        self.check_likelihood()
        if isinstance(theta, np.ndarray):  # As a tensor, it keeps float64.
            theta = parse_named_columns(theta, self.parameter_names, "theta")
        theta = self.parse_theta(theta)
        observed = self.schema.parse_observation(x_o).to(theta.device)
        batches = theta.split(max(1, MAX_ROWS_PER_CALL // len(observed.rows)))
        return torch.cat([self._evaluate_cells(batch, observed).sum((1, 2)) for batch in batches])

    def compute_derived(self, theta: ArrayLike) -> dict[str, Tensor]:
        """Evaluate the `derived` quantities.

        Args:
            theta: The parameters, (..., D), such as the draws of any posterior. A DataFrame's
                columns are matched by name.

        Returns:
            The float64 values of each quantity by its name, (...), or (1,) for one vector. A
            boolean is 1 or 0, so its mean is a probability.

        Raises:
            ValueError: If `theta` has another shape, or a function fails or does not return one
                real number for each draw.
        """
        parsed = parse_theta(theta, self.parameter_names, layout="any")
        rows = parse_theta(parsed, self.parameter_names, layout="flatten")
        draws = self.derived_quantities.compute_draws(rows).to_dict()
        shape = parsed.shape[:-1] if parsed.ndim > 1 else (-1,)
        return {name: values.reshape(shape) for name, values in draws.items()}

    def parse_theta(self, theta: ArrayLike) -> Tensor:
        """Convert parameters to a tensor, as the other methods do.

        Args:
            theta: The parameters, (B, D) or (D,). A DataFrame's columns are matched by name.

        Returns:
            θ, (B, D), in the task's dtype. A float64 tensor stays float64.

        Raises:
            ValueError: If `theta` has another shape.
        """
        parsed = parse_theta(theta, self.parameter_names, layout="vector_or_batch")
        is_tensor = isinstance(theta, Tensor)
        return parsed.to(torch.promote_types(parsed.dtype, self.dtype) if is_tensor else self.dtype)

    # The remaining methods are internal to the library, and take validated tensors.

    def replace_model(self, model: ForwardModel) -> "InverseProblem":
        """Return a copy of this problem that evaluates `model`, and selects its dtype from it.

        The copy is never of a subclass, whose methods could still call the original model.
        """
        problem = InverseProblem.__new__(InverseProblem)
        vars(problem).update(
            vars(self),
            forward_model=model,
            _model_function=model,
            _dtype_selection=None,
            origin=None,
        )
        return problem

    def replace_prior(self, prior: Distribution) -> Self:
        """Return a copy of this problem with a parsed `prior` over the same parameters."""
        problem = copy.copy(self)
        vars(problem).pop("_noise_probe", None)
        vars(problem).update(
            _prior=prior,
            normalizer=_create_normalizer(prior, self.parameter_names),
            _dtype_selection=None,
            origin=None,
        )
        return problem

    def evaluate_model(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return the model's (B, N, V) output for (B, D) parameters and (B, N, E) designs.

        If both are float32, so is the result. Otherwise it has the wider of the dtype of
        `theta` and the task's.
        """
        if torch.float64 not in (theta.dtype, design.dtype):
            return self.call_model(theta, design).to(theta)
        dtype = torch.promote_types(theta.dtype, self.dtype)
        input_dtype = dtype if self.accepts_float64 else torch.float32
        return self.call_model(theta.to(input_dtype), design.to(input_dtype)).to(dtype)

    @disable_autocast()
    def call_model(self, theta: Tensor, design: Tensor) -> Tensor:
        """Return the model's (B, N, V) output, NaN where it fails, without converting dtypes."""
        values = self.forward_model(theta, design)
        self.register_column_count(values.shape[2])
        return self.screen_predictions(values, theta, design)

    def screen_predictions(self, values: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Return the model's (B, N, V) output, with NaN where the noise is undefined."""
        if not self.has_likelihood:
            return values
        return self.observation_model.screen_predictions(values, theta, design)

    def sample_measurements(self, values: Tensor, theta: Tensor, design: Tensor) -> Tensor:
        """Add noise to the model's (B, N, V) output. A simulator's is returned unchanged."""
        return (
            self.observation_model.sample(values, theta, design) if self.has_likelihood else values
        )

    def compute_cell_log_prob(
        self, prediction: Tensor, theta: Tensor, design: Tensor, measured: Tensor
    ) -> Tensor:
        """Compute the log density of `measured` cells around a (B, N, V) `prediction`."""
        return self.observation_model.compute_cell_log_prob(prediction, theta, design, measured)

    def compute_cell_log_likelihood(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Compute each cell's log likelihood, 0 if it is missing: (B, D), (N, F) -> (B, N, V)."""
        return self._evaluate_cells(theta, Sets.from_padded(rows[None]))

    def select_dtype(self, solve: SolveFunction | None = None) -> DtypeSelection:
        """Determine `dtype` and `accepts_float64` from about four solves, and cache the result.

        Args:
            solve: Replaces `call_model`, for example by a call in a worker with a timeout.
        """
        if self.design_sampler.is_missing:  # There is no design at which to compare the dtypes.
            return DtypeSelection(torch.float64, accepts_float64=True)
        if self._dtype_selection is None:
            selector = DtypeSelector(
                self._prior,
                self.normalizer,
                self.design_sampler,
                self._observation_model,
                self.parameter_names,
                self.design_names,
                solve or self._try_call_model,
            )
            self._dtype_selection = selector.select_dtype()
        return self._dtype_selection

    def register_column_count(self, column_count: int) -> None:
        """Check the model's `column_count` against `measured_names`, or generate those from it."""
        if not self.measured_names:
            try:
                self._check_noise_broadcasting(column_count)
            except ValueError as error:
                raise OutputShapeError(str(error)) from error
            self.measured_names = resolve_names(None, "x", column_count)
        if column_count != len(self.measured_names):
            raise OutputShapeError(
                f"The model returned {column_count} columns for the {len(self.measured_names)} "
                f"measured_names {self.measured_names}."
            )

    def check_likelihood(self) -> None:
        """Raise a `ValueError` if the task has no likelihood."""
        if not self.has_likelihood:
            raise ValueError(
                "This task has a stochastic `simulator` and so no likelihood. "
                "Pass `forward` and `noise` instead."
            )

    def check_design_resolution(self, design: Tensor) -> None:
        """Raise a `ValueError` if the task needs float64, and float32 has rounded `design`."""
        if self._design_columns.may_be_rounded(design) and self.dtype == torch.float64:
            self._design_columns.check_resolution(design)

    def _parse_design(self, design: ArrayLike, theta: Tensor) -> Tensor:
        parsed = parse_design(design, self.design_names, self.categories)
        batched = self._design_columns.broadcast(parsed.to(theta), len(theta))
        self.check_design_resolution(parsed)
        return batched

    def _evaluate_cells(self, theta: Tensor, observed: Sets) -> Tensor:
        """Compute the (B, N, V) log likelihoods of one set, and validate its measurements."""
        design, measured = self.schema.split_rows(observed.rows)
        prediction = self.forward(theta, design)
        log_prob = self.compute_cell_log_prob(prediction, theta, design, measured)
        if self.dtype == torch.float64 and observed.rows.dtype == torch.float32:
            self.schema.check_rounded_cells(observed, compute_median_and_spread(observed.rows)[1])
        validator = MeasurementValidator(
            self.schema, self.observation_model, self.sample_prior, self.forward
        )
        validator.validate(observed, prediction, theta, log_prob)
        return log_prob

    def _try_call_model(self, theta: Tensor, design: Tensor) -> Tensor | str:
        try:
            return self.call_model(theta, design).cpu()
        except (OutputShapeError, ImportError):
            raise
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def _check_noise_broadcasting(self, column_count: int | None) -> None:
        if self.has_likelihood:
            model = self.observation_model
            if self.design_sampler.is_missing:  # The placeholder design has no valid limits.
                model = model.uncensored
            with seed_globals(0), torch.no_grad():
                check_broadcasting(model, *self._noise_probe, column_count)

    @cached_property
    def _noise_probe(self) -> tuple[Tensor, Tensor]:
        """Prior draws and designs at which the noise is inspected."""
        with seed_globals(0), torch.no_grad():
            theta = self._prior.sample(torch.Size([PROBE_SET_COUNT]))
        if self.design_sampler.is_missing:  # 0 is a valid index, and 1 a valid scale or count.
            placeholder = [name not in self.categories for name in self.design_names]
            return theta, theta.new_tensor([[placeholder]])
        # Sampling may advance a user's own generator, so it is skipped where possible.
        if not self.observation_model.reads_design:
            return theta, theta.new_zeros(1, 1, len(self.design_names))
        return theta, self.design_sampler.sample(2, self.num_rows[1], RandomStream(0)).to(
            theta.device
        )


def _select_model_function(
    forward: ModelFunction | None, noise: NoiseLike | None, simulator: ModelFunction | None
) -> ModelFunction:
    """Validate the combination of these arguments, and return `forward` or `simulator`."""
    if simulator is not None and forward is None and noise is None:
        return simulator
    if simulator is not None or forward is None or noise is None:
        raise ValueError("Pass `forward` together with `noise`, or else only `simulator`.")
    return forward


def _create_normalizer(prior: Distribution, parameter_names: Sequence[str]) -> Normalizer:
    """Create a normalizer that autograd can differentiate, even under `torch.inference_mode`."""
    is_inference_mode = torch.is_inference_mode_enabled()
    with disable_inference_mode():
        return Normalizer(copy.deepcopy(prior) if is_inference_mode else prior, parameter_names)
