"""The cache of reference posteriors on disk."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

from ..numerics.aliases import SetLike
from ..numerics.errors import emit_warning
from ..numerics.random import seed_globals
from ..problem.inverse_problem import InverseProblem
from ..problem.observed_problem import ObservedProblem
from ..storage.safetensors_file import read_file, write_file
from .reference import sample_reference
from .result import ExactPosterior

#: It is part of the file name, so that results of another sampler are computed again.
FORMAT_VERSION = 3
_PROBE_COUNT = 16
#: The attribute of `ExactPosterior` for each key of the file's header.
_ATTRIBUTES = {
    "log_evidence": "log_evidence",
    "log_evidence_se": "log_evidence_se",
    "ess": "ess",
    "r_hat": "r_hat",
    "pareto_k": "pareto_k",
    "efficiency": "efficiency",
    "method": "method",
    "num_solves": "num_solves",
}


def get_cache_directory() -> Path:
    """Return the environment variable `SBI_CFMTR_CACHE`, or else the user's cache directory."""
    return Path(os.environ.get("SBI_CFMTR_CACHE") or user_cache_path("sbi_cfmtr"))


@torch.no_grad()
def load_or_sample_reference(task: InverseProblem, x_o: SetLike) -> ExactPosterior:
    """Return the result of `sample_reference` with 10,000 draws, from the cache if possible.

    The file name is a hash of the data and of draws from the prior. The file holds the posterior
    density at a few points, so the result of a changed model is computed again.
    """
    problem = ObservedProblem.from_task(task, x_o)
    with seed_globals(0):
        probes = problem.prior.sample(torch.Size([_PROBE_COUNT]))
    digest = hashlib.sha256(torch.cat([problem.x_o.flatten(), probes.flatten()]).numpy().tobytes())
    name = f"reference-{FORMAT_VERSION}-{digest.hexdigest()[:24]}.safetensors"
    path = get_cache_directory() / name

    def compute_log_density(samples: Tensor) -> Tensor:
        theta = torch.cat([probes, samples[:_PROBE_COUNT]])
        return task.log_likelihood(theta, problem.x_o) + problem.prior.log_prob(theta)

    try:
        header, tensors = read_file(path, "reference", FORMAT_VERSION)
        log_density = compute_log_density(tensors["samples"])
        if torch.allclose(log_density, tensors["density"], rtol=1e-4, atol=1e-2):
            values: dict[str, Any] = {
                attribute: header["result"][key] for key, attribute in _ATTRIBUTES.items()
            }
            return ExactPosterior(tensors["samples"], **values, problem=problem)
    except (KeyError, OSError, ValueError):
        pass  # A missing or damaged file is computed again.
    result = sample_reference(task, problem.x_o, seed=0)
    header = {"result": {key: result.figures[attribute] for key, attribute in _ATTRIBUTES.items()}}
    tensors = {"samples": result.samples, "density": compute_log_density(result.samples)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, "reference", FORMAT_VERSION, header, tensors)
    except OSError as error:
        emit_warning(f"The reference posterior was not cached in {path}: {error}")
    return result
