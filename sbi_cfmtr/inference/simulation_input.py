"""The part of sbi's trainer interface that receives simulations."""

from typing import Any, Self

from sbi.inference import FMPE
from torch import Tensor
from torch.distributions import Distribution

from ..numerics.aliases import ArrayLike, SetLike, StrPath
from ..numerics.devices import resolve_device
from ..numerics.random import derive_seed, resolve_seed
from ..numerics.subspace import Subspace
from ..problem.inverse_problem import InverseProblem
from ..sbi_compat.posteriors import NeuralPosterior
from ..simulation.store import SimulationStore
from ..simulation.validation import check_simulation_count
from ..training.dataset import TrainingDataset
from ..training.stages import StagedTraining
from .pretrained import PretrainedModel
from .rounds import Round, Rounds
from .schema_inference import SchemaOptions, infer_schema
from .task_simulation import resolve_subspace, simulate_task


class SimulationInput(FMPE):
    """The base class of `FMPE_Transformer`, whose constructor sets these attributes."""

    _dataset: TrainingDataset
    _schema_options: SchemaOptions
    _pretrained: PretrainedModel | None
    _rounds: Rounds
    _round: int
    _task: InverseProblem | None
    _training: StagedTraining | None

    @classmethod
    def from_task(
        cls,
        task: InverseProblem,
        num_simulations: int = 10_000,
        *,
        subspace: Subspace | float | bool | None = None,
        seed: int | None = None,
        num_workers: int = 1,
        timeout: float | None = None,
        **settings: Any,
    ) -> Self:
        """Create a trainer with `num_simulations` simulations of a task.

        The model is solved once for each θ, at a pool of designs. If the task has a `forward`,
        `train` first learns a surrogate of it from these solves, and then trains the flow on new
        parameters from the surrogate. If held-out solves reject the surrogate, every training
        step samples new rows from the pools, and new noise.

        Args:
            task: The `Task` that defines the prior, the model, the designs and the noise.
            num_simulations: The number of solves.
            subspace: Restricts the flow to the directions that the data inform, and leaves the
                others at the prior. It is True for the default, a rank, the smallest eigenvalue
                to keep, or a `Subspace`.
            seed: Makes the subspace and the simulations reproducible.
            num_workers: As in `simulate`.
            timeout: As in `simulate`.
            **settings: Further arguments of the constructor, such as `device`.

        Returns:
            The trainer, ready for `train`.

        Raises:
            ValueError: If `settings` has an embedding net, or for the reasons of `simulate`.

        Examples:
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer.from_task(task, 100, seed=0, show_progress_bars=False)
            >>> inference.get_simulations()[0].shape
            torch.Size([100, 1])
        """
        check_simulation_count(task, num_simulations)
        trainer = cls._create_for_task(task, subspace, seed, settings)
        return trainer.simulate(
            num_simulations, seed=seed, num_workers=num_workers, timeout=timeout
        )

    @classmethod
    def from_store(
        cls,
        task: InverseProblem,
        store: SimulationStore | StrPath,
        *,
        subspace: Subspace | float | bool | None = None,
        **settings: Any,
    ) -> Self:
        """Create a trainer that streams simulations from a store, in constant memory.

        Args:
            task: The `Task` that filled the store.
            store: A `SimulationStore`, or its directory.
            subspace: As in `from_task`, with the seed of the store.
            **settings: Further arguments of the constructor, such as `device`.

        Returns:
            The trainer, ready for `train`.

        Raises:
            FileNotFoundError: If there is no store in the directory.
            ValueError: If the store is incomplete or corrupt, or belongs to another task.
        """
        if not isinstance(store, SimulationStore):
            store = SimulationStore(store)
        store.check_compatibility(task)
        seed = store.files.read_metadata().seed
        trainer = cls._create_for_task(task, subspace, seed, settings)
        trainer._dataset.add_store(task, store)
        return trainer

    def simulate(
        self,
        num_simulations: int,
        proposal: Distribution | NeuralPosterior | None = None,
        *,
        x_o: SetLike | None = None,
        seed: int | None = None,
        num_workers: int = 1,
        timeout: float | None = None,
    ) -> Self:
        """Add simulations of the task of `from_task` or `from_store`.

        Args:
            num_simulations: The number of solves.
            proposal: The distribution to draw θ from, as in `append_simulations`.
            x_o: As in `append_simulations`.
            seed: Makes the simulations reproducible, for any number of workers.
            num_workers: The number of processes; -1 for one on each core.
            timeout: The seconds that one solve may take before its process is terminated.

        Returns:
            This trainer.

        Raises:
            RuntimeError: If none of the first simulations succeeds.
            TypeError: If `proposal` has no density.
            ValueError: If the trainer has no task, `num_simulations` is out of range, or the
                model's value for a row depends on the other rows.

        Examples:
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer.from_task(task, 100, show_progress_bars=False)
            >>> len(inference.simulate(50).get_simulations()[0])
            150
        """
        if (task := self._task) is None:
            raise ValueError("`simulate` needs a trainer created by `FMPE_Transformer.from_task`.")
        check_simulation_count(task, num_simulations)
        new_round = self._rounds.resolve_round(proposal, x_o, self._dataset.normalizer, task.schema)
        simulations = simulate_task(
            task,
            num_simulations,
            new_round.proposal,
            seed=derive_seed(resolve_seed(seed), len(self._dataset.task_parts)),
            num_workers=num_workers,
            timeout=timeout,
            device=self._device,
            check_rows=self._dataset.schema is None,
            show_progress=self._show_progress_bars,
        )
        self._dataset.add_simulations(task, simulations, new_round.round_index)
        self._record_round(new_round)
        return self

    def append_simulations(
        self,
        theta: ArrayLike,
        x: SetLike,
        proposal: Distribution | NeuralPosterior | None = None,
        exclude_invalid_x: bool | None = None,
        data_device: str | None = None,
        *,
        x_o: SetLike | None = None,
        check_prior: bool = True,
    ) -> Self:
        """Add pairs of parameters and sets. The row counts may differ between sets and calls.

        Args:
            theta: Parameters, (B, D).
            x: A list of B sets, each (N, F); sets padded with rows of NaN, (B, N, F); or
                vectors, (B, F).
            proposal: The distribution of `theta`: the prior (None), a `RestrictedPrior`, a
                posterior with a default x, or any distribution with `sample` and `log_prob`.
                `train` corrects for it.
            exclude_invalid_x: False raises an error for a failed simulation (NaN or inf). By
                default it is excluded, with a warning.
            data_device: The device that holds all simulations; by default the training device.
                Only the call that adds the first simulations can set it.
            x_o: The set, (N, F), that `proposal` is focused on, unless `proposal` stores it. The
                posterior is then valid only for that set. A `RestrictedPrior` needs one.
            check_prior: Whether to test that `theta` is drawn from the prior, or from `proposal`.

        Returns:
            This trainer.

        Raises:
            TypeError: If `proposal` has no density.
            ValueError: If `theta` or `x` is malformed, `theta` is outside the prior or fails the
                test, all simulations failed, or `x` may be a time series and `design_columns`
                was not given.

        Examples:
            >>> import torch
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer(task.get_prior(), design_columns=1)
            >>> x = [torch.rand(2, 2), torch.rand(5, 2), torch.rand(3, 2)]
            >>> inference = inference.append_simulations([[0.2], [0.5], [0.7]], x)
            >>> inference.get_simulations()[1].shape
            torch.Size([3, 5, 2])
        """
        schema = self._dataset.schema
        if schema is None and data_device is not None:
            self._dataset.set_device(resolve_device(data_device))
        if schema is None and self._pretrained is not None:
            schema = self._pretrained.resolve_schema(self._schema_options)
        if schema is None:
            sets, schema = infer_schema(x, self._schema_options)
        else:
            sets = schema.parse_sets(x)
        new_round = self._rounds.resolve_round(proposal, x_o, self._dataset.normalizer, schema)
        theta, sets = new_round.screen_draws(theta, sets, self._dataset, check_draws=check_prior)
        self._dataset.add_sets(
            theta,
            sets,
            schema,
            new_round.round_index,
            check_prior=check_prior and new_round.round_index == 0,
            exclude_failed=exclude_invalid_x is not False,
        )
        self._record_round(new_round)
        return self

    def get_simulations(self, starting_round: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Return the simulations that did not fail, with one set for each solve of a task.

        Args:
            starting_round: The first round to include. Round 0 is drawn from the prior.

        Returns:
            θ, (B, D); x, in the shape in which it was appended, with sets padded by rows of NaN
                to (B, N, F); and a mask of the θ that were drawn from the prior, (B, 1).

        Raises:
            ValueError: If these rounds have no simulations.

        Examples:
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer.from_task(task, 100, seed=0, show_progress_bars=False)
            >>> theta, x, is_from_prior = inference.get_simulations()
            >>> theta.shape, len(x), bool(is_from_prior.all())
            (torch.Size([100, 1]), 100, True)
        """
        return self._dataset.to_tensors(starting_round)

    @classmethod
    def _create_for_task(
        cls,
        task: InverseProblem,
        subspace: Subspace | float | bool | None,
        seed: int | None,
        settings: dict[str, Any],
    ) -> Self:
        if settings.get("pretrained") is None:
            subspace = resolve_subspace(task, subspace, seed)
        settings = {"parameter_names": task.parameter_names, "subspace": subspace} | settings
        trainer = cls(task.get_prior(), **settings)
        if trainer._schema_options.is_flattened:
            raise ValueError("A task's sets need the set transformer; omit `vf_estimator`.")
        if trainer._pretrained is not None:
            trainer._pretrained.check_task(task)
        trainer._task = task
        return trainer

    def _record_round(self, new_round: Round) -> None:
        self._rounds.record_round(new_round)
        self._round = self._rounds.last_index
        self._training = None  # An interrupted training cannot resume on other simulations.
