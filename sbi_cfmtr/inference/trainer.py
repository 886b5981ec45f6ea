"""`FMPE_Transformer`, the adapter of this package's training to sbi's trainer interface."""

import copy
import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cloudpickle
import sbi
import torch
from sbi.neural_nets import FlowMatchingConfig
from torch import nn

from ..flow.architecture import Architecture
from ..flow.estimator import SetFlowEstimator
from ..flow.solvers import Solver
from ..numerics.aliases import PriorLike, StrPath
from ..numerics.devices import resolve_device
from ..numerics.errors import emit_warning
from ..numerics.subspace import Subspace
from ..numerics.threads import select_threading
from ..numerics.validation import parse_count
from ..posteriors.set_posterior import SetPosterior
from ..priors import parse_named_prior
from ..sbi_compat.estimators import get_flow_matching_config
from ..sbi_compat.posteriors import VectorFieldPosteriorParameters
from ..sbi_compat.tracking import Tracker
from ..storage.atomic_write import write_atomically
from ..surrogates.forward_surrogate import ForwardSurrogate
from ..training.checkpoint import Checkpoint
from ..training.dataset import TrainingDataset
from ..training.distributed import Ranks
from ..training.progress import NullTracker, run_training
from ..training.settings import TrainingSettings
from ..training.stages import StagedTraining
from .arguments import (
    check_cuda_graph,
    check_posterior_parameters,
    check_same_prior,
    check_sbi_train_arguments,
    check_subspace,
    convert_numpy_scalar,
)
from .preparation import (
    EstimatorOptions,
    OpenedCheckpoint,
    TrainingOptions,
    open_checkpoint,
    prepare_training,
)
from .pretrained import PretrainedModel
from .proposal_correction import ProposalCorrection
from .rounds import Rounds
from .schema_inference import SchemaOptions
from .simulation_input import SimulationInput

_MAX_DESIGN_COLUMNS = 1_000_000


class FMPE_Transformer(SimulationInput):
    """A trainer of one flow-matching network that gives the posterior for any set of rows.

    A row is (design columns..., measured columns...), and the rows of a set have no order. Add
    simulations with `append_simulations`, or create the trainer with `from_task` or `from_store`.
    Then call `train` and `build_posterior`, as with sbi's `FMPE`.

    Args:
        prior: A continuous torch distribution over D parameters, or a list of marginals.
        vf_estimator: As in sbi, but only its `embedding_net` is used. That net then receives
            each x with its shape and order, and replaces the set transformer.
        design_columns: The number of leading columns that give where or when a row was
            measured; 0 for i.i.d. rows. Required if most sets have the same number of rows.
        allow_missing: Whether NaN in a measured cell means "not measured". Otherwise it marks a
            failed simulation.
        parameter_names: One name for each parameter.
        column_names: One name for each column of a row.
        architecture: The size of the network. The default depends on D.
        subspace: The directions in which the flow acts; `from_task` can compute them.
        pretrained: A `SetPosterior`, or the path of its file, from whose weights training starts.
            It supplies the prior, the columns, the architecture and the subspace. The new model
            covers the set sizes and designs of the new simulations.
        density_estimator: As in sbi, which accepts only None; use `vf_estimator`.
        device: The training device, which must support float64. The prior may stay on the CPU.
        logging_level: As in sbi, where it has no effect.
        summary_writer: As in sbi, which accepts only None; use `tracker`.
        tracker: An sbi tracker that receives the losses. By default nothing is logged.
        show_progress_bars: Whether to show the progress of simulation and training.

    Raises:
        TypeError: If `prior` is not a torch distribution, or `vf_estimator` is a custom builder.
        ValueError: If `prior` is discrete, has more than 256 parameters without a `subspace`, or
            does not match `parameter_names` or `subspace`, if an argument contradicts `pretrained`,
            or if `device` lacks float64.

    Examples:
        >>> from sbi_cfmtr import FMPE_Transformer
        >>> theta, x = task.get_data(100, seed=0)
        >>> inference = FMPE_Transformer(
        ...     task.get_prior(), design_columns=1, show_progress_bars=False
        ... )
        >>> estimator = inference.append_simulations(theta, x).train(steps=2, seed=0)
        >>> inference.build_posterior().sample((5,), x=x[0], show_progress_bars=False).shape
        torch.Size([5, 1])
    """

    _neural_net: SetFlowEstimator | None

    def __init__(
        self,
        prior: PriorLike | None = None,
        vf_estimator: FlowMatchingConfig | Callable[..., nn.Module] | str | None = None,
        *,
        design_columns: int | None = None,
        allow_missing: bool = False,
        parameter_names: Sequence[str] | None = None,
        column_names: Sequence[str] | None = None,
        architecture: Architecture | None = None,
        subspace: Subspace | None = None,
        pretrained: SetPosterior | StrPath | None = None,
        density_estimator: None = None,
        device: str = "cpu",
        logging_level: int | str | None = None,
        summary_writer: None = None,
        tracker: Tracker | None = None,
        show_progress_bars: bool = True,
    ) -> None:
        super().__init__(
            density_estimator=density_estimator,
            device=resolve_device(device),
            logging_level=logging_level,
            summary_writer=summary_writer,
            tracker=tracker,
            show_progress_bars=show_progress_bars,
        )
        self._flow_config = get_flow_matching_config(vf_estimator)
        embedding_net: nn.Module | None = self._flow_config.embedding_net
        if isinstance(embedding_net, nn.Identity):
            embedding_net = None
        if vf_estimator is not None and embedding_net is None:
            emit_warning(
                "`vf_estimator` has no embedding net, so it has no effect. Set the size of the "
                "network with `architecture=`."
            )
        self._pretrained = None
        self._surrogate: ForwardSurrogate | None = None
        if pretrained is not None:
            self._pretrained = PretrainedModel(pretrained, prior, embedding_net)
            self._pretrained.check_settings(architecture, subspace)
            self._neural_net = self._pretrained.estimator
            self._surrogate = self._pretrained.surrogate
            prior = self._neural_net.normalizer.prior if prior is None else prior
            architecture = self._neural_net.architecture
            subspace = self._neural_net.subspace
            if embedding_net is None and self._pretrained.embedding_net is not None:
                embedding_net = self._pretrained.embedding_net
                self._flow_config = FlowMatchingConfig(embedding_net=embedding_net)
        self._prior, names = parse_named_prior(prior, parameter_names)
        check_subspace(subspace, len(names))
        if design_columns is not None:
            design_columns = parse_count(design_columns, "design_columns", 0, _MAX_DESIGN_COLUMNS)
        self._schema_options = SchemaOptions(
            parameter_names=names,
            column_names=column_names,
            design_column_count=design_columns,
            allow_missing=allow_missing or hasattr(embedding_net, "accepts_nan_input"),
            is_flattened=embedding_net is not None,
        )
        flow_dim = len(names) if subspace is None else subspace.rank
        self._architecture = architecture or Architecture.from_parameter_count(flow_dim)
        normalizer = None if self._pretrained is None else self._pretrained.estimator.normalizer
        self._dataset = TrainingDataset(self._prior, names, subspace, self._device, normalizer)
        self._rounds = Rounds()
        self._task = None
        self._training = None
        self._correction: ProposalCorrection | None = None

    @property
    def finished(self) -> bool:
        """Whether the last call of `train` ran to its end, and was not interrupted by Ctrl-C."""
        return self._training is not None and self._training.is_finished

    @property
    def training_settings(self) -> TrainingSettings | None:
        """The settings of the last training, with the resolved `step_count` and `seed`.

        It is None before `train`, and after further simulations are added.
        """
        return None if self._training is None else self._training.settings

    def train(  # type: ignore[override]
        self,
        training_batch_size: int = 192,
        learning_rate: float | None = None,
        validation_fraction: float = 0.05,
        stop_after_epochs: int = 15,
        max_num_epochs: int | None = None,
        clip_max_norm: float | None = 1.0,
        calibration_kernel: None = None,
        *,
        steps: int | None = None,
        seed: int | None = None,
        emulate: bool = True,
        allow_lost: bool = False,
        checkpoint: StrPath | None = None,
        distributed: bool = False,
        cuda_graph: bool = False,
        resume_training: bool = False,
        force_first_round_loss: bool = False,
        discard_prior_samples: bool = False,
        retrain_from_scratch: bool = False,
        show_train_summary: bool = False,
        **unused: object,
    ) -> SetFlowEstimator:
        """Train the network. A further call starts from the weights of the previous one.

        After Ctrl-C or a non-finite loss, it warns and returns the best weights so far. The
        losses are in the attribute `summary`.

        Args:
            training_batch_size: The number of sets in a step. It is reduced for sets of more
                than 16 rows.
            learning_rate: The peak learning rate, which decays to zero. The default is 6e-3, or
                1.5e-3 for fine-tuning. sbi's default of 5e-4 is too low for these optimizers.
            validation_fraction: The fraction of the simulations that is held out, up to about
                2,048 of them.
            stop_after_epochs: Stops after this many validations, and at least as many epochs,
                without improvement.
            max_num_epochs: Limits the steps to this many passes over the simulations.
            clip_max_norm: The maximum gradient norm; None for no clipping.
            calibration_kernel: Not supported.
            steps: The number of steps. The default grows with the number of simulations, and
                adapts to the validation loss unless `max_num_epochs` is given.
            seed: Makes training reproducible. None uses torch's global generator.
            emulate: Whether training may use sets from a learned model: a surrogate of the
                task's `forward`, or a model of the rows of few fixed sets. Held-out simulations
                decide whether they are used.
            allow_lost: Whether to train although simulations timed out or killed their worker.
            checkpoint: A file to which the training state is written every few seconds.
            distributed: Whether to split each batch among the ranks of torch's process group.
            cuda_graph: Whether to replay each step as a CUDA graph. It needs a CUDA device, and
                supports neither `distributed` nor an embedding net. It has not been run on a GPU.
            resume_training: Whether to finish an interrupted training with its original
                settings: that of `checkpoint` if the file exists, and otherwise this trainer's.
            force_first_round_loss: Has no effect. Proposals are always corrected for.
            discard_prior_samples: Whether to use only the rounds with a proposal, if there are any.
            retrain_from_scratch: Whether to start from new weights.
            show_train_summary: Whether to print the step count and the best validation loss.
            **unused: sbi's `dataloader_kwargs`, `ema_loss_decay`, `validation_times`,
                `validation_times_nugget`, `num_atoms` and `use_combined_loss`, which have no effect
                and cause a warning.

        Returns:
            A copy of the network with the lowest validation loss.

        Raises:
            FileExistsError: If `checkpoint` exists and `resume_training` is False.
            NotImplementedError: If `calibration_kernel` is given.
            ValueError: If there are fewer than 2 simulations, a setting is out of range,
                simulations were lost without `allow_lost`, the correction for a proposal is too
                noisy, `checkpoint` belongs to another training, or `cuda_graph` is not supported.

        Examples:
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer.from_task(task, 100, seed=0, show_progress_bars=False)
            >>> estimator = inference.train(steps=2, seed=0)
            >>> inference.finished, len(inference.summary["validation_loss"])
            (True, 1)
        """
        check_sbi_train_arguments(calibration_kernel, unused)
        if cuda_graph:
            has_embedding_net = self._schema_options.is_flattened
            check_cuda_graph(
                self._device, distributed=distributed, has_embedding_net=has_embedding_net
            )
        if not allow_lost:
            self._dataset.check_lost_simulations()
        options = TrainingOptions(
            step_count=convert_numpy_scalar(steps),
            max_epoch_count=convert_numpy_scalar(max_num_epochs),
            seed=seed,
            batch_size=convert_numpy_scalar(training_batch_size),
            learning_rate=convert_numpy_scalar(learning_rate),
            validation_fraction=convert_numpy_scalar(validation_fraction),
            stop_after_epochs=convert_numpy_scalar(stop_after_epochs),
            clip_max_norm=convert_numpy_scalar(clip_max_norm),
            emulate=emulate,
            first_round=1 if discard_prior_samples and self._round > 0 else 0,
            uses_cuda_graph=bool(cuda_graph),
        )
        ranks = Ranks.from_process_group() if distributed else Ranks()
        digest = "" if self._pretrained is None else self._pretrained.compute_digest()
        opened = open_checkpoint(
            checkpoint,
            self._dataset,
            options,
            ranks,
            resume=resume_training,
            pretrained_digest=digest,
        )
        prepare = partial(self._prepare_training, options, ranks, from_scratch=retrain_from_scratch)
        input_shape = self._dataset.schema.input_shape if self._dataset.schema else ()
        with select_threading(self._device, ranks.world_size, input_shape):
            training = self._training
            if opened.content or not resume_training or training is None or training.is_finished:
                training = prepare(opened)
            if opened.content:
                self._summary = opened.content.summary
            if not self._run_training(training, opened.checkpoint):
                # The checkpoint is of the discarded training.
                training = prepare(OpenedCheckpoint(None, None))
                self._run_training(training, None)
        if show_train_summary:
            best_loss = self._summary["best_validation_loss"][-1]
            print(f"Took {training.step} steps. Best validation loss: {best_loss:.4f}")
        assert self._neural_net is not None
        return copy.deepcopy(self._neural_net)

    def build_posterior(  # type: ignore[override]
        self,
        vector_field_estimator: SetFlowEstimator | None = None,
        prior: PriorLike | None = None,
        sample_with: str = "ode",
        vectorfield_sampling_parameters: dict[str, Any] | None = None,
        posterior_parameters: VectorFieldPosteriorParameters | None = None,
        *,
        solver: Solver | None = None,
        extrapolate: bool = False,
    ) -> SetPosterior:
        """Build the posterior of the trained network.

        Args:
            vector_field_estimator: A network that `train` returned; by default the latest.
            prior: None, or the prior of the training, which the network contains.
            sample_with: Only "ode" is supported.
            vectorfield_sampling_parameters: sbi's older form of `posterior_parameters`.
            posterior_parameters: sbi's settings of a posterior, which have no effect.
            solver: The default ODE solver, as in `SetPosterior`.
            extrapolate: Whether sets outside the training range are accepted by default.

        Returns:
            A posterior with its own copy of the network, which further training does not change.

        Raises:
            TypeError: If `posterior_parameters` is not a `VectorFieldPosteriorParameters`.
            ValueError: If there is no trained network, or for another `prior` or `sample_with`.

        Examples:
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer(task.get_prior())
            >>> inference.build_posterior(posterior.estimator).parameter_names
            ('m',)
        """
        estimator = self._neural_net if vector_field_estimator is None else vector_field_estimator
        if not isinstance(estimator, SetFlowEstimator):
            raise ValueError("There is no network trained by FMPE_Transformer. Call `train` first.")
        if sample_with != "ode":
            raise ValueError(f'Only sample_with="ode" is supported; got {sample_with!r}.')
        if prior is not None:
            check_same_prior(prior, self._prior, self._dataset.parameter_names)
        check_posterior_parameters(posterior_parameters, vectorfield_sampling_parameters)
        posterior = SetPosterior(
            copy.deepcopy(estimator), solver, extrapolate, surrogate=copy.deepcopy(self._surrogate)
        )
        self._posterior = posterior
        return posterior

    def save(self, filename: StrPath) -> None:
        """Pickle the trainer for sbi's `load`, including lambdas and closures in its task.

        To keep only the trained network, in a versioned format, use `SetPosterior.save`.

        Args:
            filename: The file, which is replaced atomically.

        Raises:
            OSError: If the file cannot be written.

        Examples:
            >>> from sbi_cfmtr import FMPE_Transformer
            >>> inference = FMPE_Transformer.from_task(task, 100, seed=0, show_progress_bars=False)
            >>> inference.save("trainer.pt")
            >>> len(FMPE_Transformer.load("trainer.pt").get_simulations()[0])
            100
        """
        buffer = io.BytesIO()
        torch.save({"sbi_version": sbi.__version__, "object": self}, buffer, cloudpickle)
        write_atomically(filename, buffer.getvalue())

    def _default_tracker(self) -> Tracker:
        return NullTracker()

    def _prepare_training(
        self,
        options: TrainingOptions,
        ranks: Ranks,
        opened: OpenedCheckpoint,
        *,
        from_scratch: bool,
    ) -> StagedTraining:
        target = self._rounds.target_observation
        correction = self._rounds.create_correction(
            self._dataset, options.first_round, self._neural_net
        )
        estimator_options = EstimatorOptions(
            architecture=self._architecture,
            flow_config=self._flow_config,
            previous_estimator=None if from_scratch else self._neural_net,
            is_fine_tuning=self._pretrained is not None and target is None,
            origin=None if self._task is None else self._task.origin,
            target_observation=target,
            device=self._device,
        )
        weights = () if correction is None else correction.weights
        training = prepare_training(
            self._dataset, estimator_options, options, ranks, opened, weights
        )
        if self._pretrained is not None and target is None:
            metadata = training.estimator_loop.model.metadata
            self._pretrained.report_range_change(metadata.training_range)
        self._correction = correction
        self._training = training
        return training

    def _run_training(self, training: StagedTraining, checkpoint: Checkpoint | None) -> bool:
        """Keep the trained networks and return True, unless clipped weights have biased them."""
        show_progress = self._show_progress_bars
        run_training(
            training, self._summary, self._tracker, checkpoint, show_progress=show_progress
        )
        estimator = training.build_best_estimator()
        if training.is_finished and not self._rounds.confirm_coverage(self._correction, estimator):
            return False
        self._neural_net = estimator
        self._surrogate = training.build_surrogate()
        if self._surrogate is None and self._pretrained is not None:
            solves = self._dataset.list_example_solves()
            self._surrogate = self._pretrained.select_surrogate(self._task, solves)
        return True
