"""Running a training with a progress bar, a tracker, checkpoints and handling of Ctrl-C."""

import time

from ..monitoring.progress import create_progress_bar
from ..numerics.errors import TrainingInterruptedWarning, emit_warning
from ..sbi_compat.tracking import Tracker
from .checkpoint import Checkpoint
from .checkpoint_format import Summary
from .loop import ValidationMetrics
from .stages import StagedTraining


class NullTracker:
    """A tracker that records nothing. sbi's default writes `sbi-logs` to the working directory."""

    log_dir = None

    def _ignore_call(self, *args: object, **kwargs: object) -> None:
        pass

    log_metric = _ignore_call
    log_metrics = _ignore_call
    log_params = _ignore_call
    add_figure = _ignore_call
    flush = _ignore_call


def run_training(
    training: StagedTraining,
    summary: Summary,
    tracker: Tracker,
    checkpoint: Checkpoint | None,
    *,
    show_progress: bool,
) -> None:
    """Run `training` to its end or to a KeyboardInterrupt, and append its metrics to `summary`.

    An epoch of `summary` is the interval between two validations. Only rank 0 writes output.
    """
    if training.ranks.rank > 0:
        tracker = NullTracker()
        checkpoint = None
        show_progress = False
    epoch_count = 0
    epoch_start = time.perf_counter()
    is_interrupted = False
    try:
        if (fit := training.surrogate_fit) is not None and training.is_fitting_surrogate:
            with create_progress_bar(
                "Training the surrogate",
                fit.loop.end_step,
                initial=fit.loop.step,
                enabled=show_progress,
            ) as progress_bar:
                for _ in training.fit_surrogate():
                    progress_bar.total = fit.loop.end_step
                    progress_bar.update()
                    if checkpoint and checkpoint.is_due():
                        checkpoint.save_training(training, summary)
            epoch_start = time.perf_counter()
        with create_progress_bar(
            "Training", training.step_count, initial=training.step, enabled=show_progress
        ) as progress_bar:
            for metrics in training.run_steps():
                progress_bar.total = training.step_count
                progress_bar.update(training.step - progress_bar.n)
                if metrics is not None:
                    _record_metrics(metrics, time.perf_counter() - epoch_start, summary, tracker)
                    loss_text = f"{metrics.validation_loss:.3f}"
                    progress_bar.set_postfix(validation=loss_text, refresh=False)
                    epoch_count += 1
                    epoch_start = time.perf_counter()
                if checkpoint and (checkpoint.is_due() or training.is_finished):
                    checkpoint.save_training(training, summary)
                    tracker.flush()
    except KeyboardInterrupt:
        if training.ranks.world_size > 1:  # The other ranks have stopped at other steps.
            raise
        training.estimator_loop.validate_model()
        is_interrupted = True
    has_diverged = training.estimator_loop.has_diverged
    summary["epochs_trained"].append(epoch_count)
    summary["best_validation_loss"].append(training.estimator_loop.best.loss)
    summary["converged"].append(not (is_interrupted or has_diverged))
    summary.setdefault("emulated", []).append(training.is_best_emulated)
    tracker.flush()
    outcome = (
        f"at step {training.step}. The best weights so far, of step {training.best_step}, are kept."
    )
    if has_diverged:
        emit_warning(f"The loss became non-finite (try a lower `learning_rate`) {outcome}")
    elif is_interrupted:
        emit_warning(TrainingInterruptedWarning(f"Training was interrupted {outcome}"))


def _record_metrics(
    metrics: ValidationMetrics, duration_seconds: float, summary: Summary, tracker: Tracker
) -> None:
    values = {
        "training_loss": metrics.training_loss,
        "validation_loss": metrics.validation_loss,
        "epoch_durations_sec": duration_seconds,
    }
    for name, value in values.items():
        summary[name].append(value)
    tracker.log_metrics(values, step=metrics.step)
