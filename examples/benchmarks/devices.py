"""Training sets per second on a device, for several batch sizes, beside sbi's NPE and FMPE.

All methods train on the same stored SEIR sets through their public `train`. A rate covers a few
seconds after a warm-up, including batch building and validation. A GPU needs about two minutes.
"""

import argparse
import time
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import torch
from peers import Standardizer, create_sbi_trainer
from result_tables import format_number, save_table
from sbi.utils import BoxUniform
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from sbi_cfmtr import FMPE_Transformer, get_task
from sbi_cfmtr.training.loop import TrainingLoop

SET_COUNT = 30_000
#: A limit on steps and epochs that ends no training before its rate is known.
MAX_TRAINING_LENGTH = 30_000
#: The steps before the timing starts, in which libraries are initialized and graphs captured.
WARMUP_STEP_COUNT = 25


class MeasurementComplete(Exception):
    """Ends a training whose rate is known."""


class RateMeter:
    """A counter of the sets that a training processes in `duration_seconds` after its warm-up."""

    def __init__(self, device: torch.device, duration_seconds: float) -> None:
        self.sets_per_second = float("nan")
        self._device = device
        self._duration_seconds = duration_seconds
        self._step_count = 0
        self._set_count = 0
        self._start_time = 0.0

    def record_step(self, set_count: int) -> None:
        """Count a step of `set_count` sets, or raise `MeasurementComplete`."""
        self._step_count += 1
        if self._step_count <= WARMUP_STEP_COUNT:
            return
        if not self._set_count:
            self._start_time = self._read_clock()
        elif time.perf_counter() - self._start_time > self._duration_seconds:
            self.sets_per_second = self._set_count / (self._read_clock() - self._start_time)
            raise MeasurementComplete
        self._set_count += set_count

    def _read_clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def train_plugin(
    theta: Tensor, x: Tensor, device: str, batch_size: int, meter: RateMeter, *, cuda_graph: bool
) -> None:
    sample_batch = TrainingLoop._sample_batch

    def sample_counted_batch(loop: TrainingLoop, step: int) -> tuple:
        batch, stream = sample_batch(loop, step)
        meter.record_step(len(batch.z))
        return batch, stream

    inference = FMPE_Transformer(
        get_task("seir").get_prior(), design_columns=1, device=device, show_progress_bars=False
    )
    with patch.object(TrainingLoop, "_sample_batch", sample_counted_batch):
        inference.append_simulations(theta, x).train(
            batch_size,
            stop_after_epochs=MAX_TRAINING_LENGTH,
            steps=MAX_TRAINING_LENGTH,
            seed=0,
            emulate=False,
            cuda_graph=cuda_graph,
        )


def train_sbi(
    theta: Tensor, x: Tensor, device: str, batch_size: int, meter: RateMeter, *, method: str
) -> None:
    prior = BoxUniform(theta.amin(0), theta.amax(0), device=device)  # sbi needs it on the device.
    inference = create_sbi_trainer(method, prior, x.shape[-1], device)
    inference.append_simulations(
        theta.to(device), Standardizer(x)(x).to(device), exclude_invalid_x=False
    )
    with register_optimizer_step_post_hook(lambda *_: meter.record_step(batch_size)):
        inference.train(training_batch_size=batch_size, stop_after_epochs=MAX_TRAINING_LENGTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[192, 768, 3072])
    parser.add_argument("--seconds", type=float, default=4.0, help="the duration of each timing")
    arguments = parser.parse_args()
    device = arguments.device

    methods = {
        "sbi NPE": partial(train_sbi, method="npe"),
        "sbi FMPE": partial(train_sbi, method="fmpe"),
        "`sbi_cfmtr`": partial(train_plugin, cuda_graph=False),
    }
    device_name = str(device)
    if device.type == "cuda":
        methods["`sbi_cfmtr`, `cuda_graph=True`"] = partial(train_plugin, cuda_graph=True)
        device_name = torch.cuda.get_device_name(device)
    theta, x = get_task("seir").get_data(SET_COUNT, seed=0)
    rows = []
    for name, train in methods.items():
        row = {f"Sets per second on {device_name}": name}
        for batch_size in arguments.batch_sizes:
            torch.manual_seed(0)
            meter = RateMeter(device, arguments.seconds)
            with suppress(MeasurementComplete):
                train(theta, x, str(device), batch_size, meter)
            print(f"{name}, batches of {batch_size}: {meter.sets_per_second:,.0f}", flush=True)
            row[f"Batches of {batch_size:,}"] = format_number(meter.sets_per_second)
        rows.append(row)
    save_table(f"devices-{device.type}", rows)


if __name__ == "__main__":
    main()
