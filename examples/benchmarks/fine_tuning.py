"""Compare fine-tuning to sets twice as large with training from scratch, by the exact KL.

The model is an oscillation with unknown frequency, whose posterior has several modes for few rows.
It is linear in the two amplitudes, so the evidence needs only a grid over the frequency.
"""

import argparse
import math
from functools import partial

import torch
from common import load_or_train_model, start_benchmark
from result_tables import save_table
from torch import Tensor
from torch.distributions import Normal, Uniform

from sbi_cfmtr import FMPE_Transformer, GaussianNoise, SetPosterior, Task

NOISE_SD = 0.3
FREQUENCY_RANGE = (2.0, 12.0)
GRID_SIZE = 2000
SOLVE_COUNT = 10_000
EVALUATION_SET_COUNT = 2000
MIN_ROW_COUNT = 4
ORIGINAL_MAX_ROW_COUNT = 16
#: The default learning rate was selected with the seeds 0, 1 and `common.EVALUATION_SEED`.
ORIGINAL_SEED = 10
EVALUATION_SEED = 31415


def compute_basis(frequency: Tensor, times: Tensor) -> Tensor:
    """Return the sine and the cosine, (..., N, 2), for (..., 1) frequencies and (..., N) times."""
    return torch.stack([(frequency * times).sin(), (frequency * times).cos()], -1)


def create_task(max_row_count: int) -> Task:
    """Return the task for sets of up to `max_row_count` rows."""
    return Task(
        [Normal(0.0, 1.0), Normal(0.0, 1.0), Uniform(*FREQUENCY_RANGE)],
        lambda theta, design: compute_basis(theta[:, 2:], design[..., 0]) @ theta[:, :2, None],
        lambda set_count, row_count: torch.rand(set_count, row_count, 1),
        GaussianNoise(NOISE_SD),
        num_rows=(MIN_ROW_COUNT, max_row_count),
    )


def compute_exact_log_prob(theta: Tensor, rows: Tensor) -> float:
    """Return log p(θ | rows), with the amplitudes of the evidence integrated in closed form."""
    theta = theta.double()
    times, values = rows[rows[:, 0].isfinite()].double().T
    low, high = FREQUENCY_RANGE
    grid = low + (high - low) * (torch.arange(GRID_SIZE).double()[:, None] + 0.5) / GRID_SIZE
    basis = compute_basis(grid, times) / NOISE_SD
    precision = torch.eye(2) + basis.mT @ basis
    projection = basis.mT @ (values / NOISE_SD)
    quadratic = (projection * torch.linalg.solve(precision, projection)).sum(-1)
    log_evidence = ((quadratic - precision.logdet()) / 2).logsumexp(0) - math.log(GRID_SIZE)
    log_evidence += Normal(0.0, NOISE_SD).log_prob(values).sum()
    prediction = compute_basis(theta[2:], times) @ theta[:2]
    log_likelihood = Normal(prediction, NOISE_SD).log_prob(values).sum()
    log_prior = Normal(0.0, 1.0).log_prob(theta[:2]).sum() - math.log(high - low)
    return float(log_likelihood + log_prior - log_evidence)


def train_model(
    name: str, task: Task, step_count: int, seed: int, **settings: SetPosterior
) -> tuple[SetPosterior, float]:
    """Return a cached model from `SOLVE_COUNT` solves, and its CPU seconds."""
    create_trainer = partial(
        FMPE_Transformer.from_task,
        task,
        SOLVE_COUNT,
        seed=seed,
        show_progress_bars=False,
        **settings,
    )
    cache_key = f"oscillation-{name}-{step_count}-seed-{seed}"
    return load_or_train_model(cache_key, create_trainer, step_count, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=900, help="the steps of a new model")
    parser.add_argument(
        "--seed",
        type=int,
        default=ORIGINAL_SEED,
        help="the seed of the original model; the other models use the next integer",
    )
    options = parser.parse_args()
    step_count = options.steps
    seed = options.seed + 1
    start_benchmark()
    task = create_task(2 * ORIGINAL_MAX_ROW_COUNT)
    original_task = create_task(ORIGINAL_MAX_ROW_COUNT)
    original = train_model("original", original_task, step_count, options.seed)
    models = {
        ("The original, extrapolated", step_count): original,
        ("From scratch", step_count): train_model("new", task, step_count, seed),
        ("From scratch", step_count // 3): train_model("new", task, step_count // 3, seed),
        ("Fine-tuned", step_count // 3): train_model(
            "fine-tuned", task, step_count // 3, seed, pretrained=original[0]
        ),
    }
    theta, x = task.get_data(EVALUATION_SET_COUNT, seed=EVALUATION_SEED)
    exact = torch.tensor([compute_exact_log_prob(*pair) for pair in zip(theta, x, strict=True)])
    is_large = x[..., 0].isfinite().sum(1) > ORIGINAL_MAX_ROW_COUNT
    losses = {
        key: exact - posterior.log_prob_batched(theta, x, solver=16, extrapolate=True)[0]
        for key, (posterior, _) in models.items()
    }
    rows = []
    for (name, steps), loss in losses.items():
        difference = loss - losses["From scratch", step_count]
        standard_error = difference.std() / math.sqrt(len(difference))
        rows.append(
            {
                "Model": name,
                "Steps": steps,
                "KL": f"{loss.mean():.3f}",
                "Difference": f"{difference.mean():.3f} ± {standard_error:.3f}",
                "4 to 16 rows": f"{loss[~is_large].mean():.3f}",
                "17 to 32 rows": f"{loss[is_large].mean():.3f}",
                "CPU seconds": round(models[name, steps][1]),
            }
        )
    save_table("fine_tuning", rows)


if __name__ == "__main__":
    main()
