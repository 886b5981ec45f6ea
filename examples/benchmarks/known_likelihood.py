"""Our exact samplers beside other packages' samplers for a known likelihood, at an ESS of 1,000.

The other packages need `make samplers-env`. Each result is cached as a JSON file.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    OUTPUT_DIRECTORY,
    STANDARD_BUDGETS,
    load_or_compute,
    load_or_train_from_task,
    start_benchmark,
    time_call,
)
from result_tables import format_number, save_table

from sbi_cfmtr import get_task, refine, sample_posterior

TARGET_ESS = 1000
EXTRAPOLATED_SET_COUNT = 100
#: The largest difference between the two implementations' log likelihoods, at posterior draws.
MAX_LIKELIHOOD_DIFFERENCE = 0.05
SAMPLERS_PYTHON = Path(__file__).parents[2] / ".venv-samplers/bin/python"
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
PEER_METHODS = {
    "nuts": "NumPyro's NUTS",
    "pocomc-no-flow": "pocoMC without its flow",
    "nautilus": "nautilus",
    "pocomc": "pocoMC",
    "pyvbmc": "PyVBMC",
}
#: The `surrogate` argument of `sample_posterior` or of `refine`, for each of our methods.
FIT_METHODS = {"fit-direct": False, "fit-surrogate": True}
REFINE_METHODS = {"refine-direct": False, "refine-surrogate": True, "refine-only": "only"}
LABELS = {
    **{name: f"`sample_posterior`, `surrogate={value}`" for name, value in FIT_METHODS.items()},
    **{name: f"`refine`, `surrogate={value!r}`" for name, value in REFINE_METHODS.items()},
    **PEER_METHODS,
}


class Comparison:
    """The runs of all methods on one numbered observation, whose index is also their seed."""

    def __init__(self, options: argparse.Namespace, index: int) -> None:
        self.options = options
        self.index = index
        self.name = f"{options.task}-{index}"
        self.task = get_task(options.task)
        self.x_o = self.task.get_observation(index)
        self.nuts_draws_path = OUTPUT_DIRECTORY / f"{self.name}-nuts.npy"

    def load_result(self, method: str) -> dict:
        """Return the cached result of `method` or of "reference", after running it if necessary."""
        return load_or_compute(
            method,
            partial(self._run_method, method),
            self.options.results / "known_likelihood" / self.name,
        )

    def _run_method(self, method: str) -> dict:
        print(f"Running {method} on {self.name}", flush=True)
        if method == "reference":
            return self._run_reference()
        if method in PEER_METHODS:
            return self._call_worker(method, self.options.timeout)
        return self._run_own_method(method)

    def _call_worker(self, method: str, timeout: float) -> dict:
        if not SAMPLERS_PYTHON.exists():
            raise SystemExit("The samplers need a separate environment: run `make samplers-env`.")
        request = {
            "task": self.options.task,
            "x_o": self.x_o.tolist(),
            "seed": self.index,
            "target_ess": TARGET_ESS,
            "timeout": timeout,
            "nuts_draws_path": str(self.nuts_draws_path),
        }
        with tempfile.TemporaryDirectory() as directory:
            request_path = Path(directory, "request.json")
            response_path = Path(directory, "response.json")
            request_path.write_text(json.dumps(request))
            script_path = Path(__file__).with_name("sampler_worker.py")
            command = [SAMPLERS_PYTHON, script_path, method, request_path, response_path]
            subprocess.run(command, check=True, env=os.environ | ONE_THREAD)
            return json.loads(response_path.read_text())

    def _run_reference(self) -> dict:
        """Compute the reference, and check that its likelihood is the task's."""
        if self.load_result("nuts")["is_finished"] and not self.nuts_draws_path.exists():
            self._call_worker("nuts", self.options.timeout)
        if not self.nuts_draws_path.exists():
            raise SystemExit(
                f"The reference of {self.name} needs the draws of NUTS, which exceeded --timeout."
            )
        reference = self._call_worker("reference", math.inf)
        probes = reference.pop("probes")
        log_likelihood = self.task.log_likelihood(np.array(probes["theta"]), self.x_o)
        difference = float(np.abs(log_likelihood.numpy() - probes["log_likelihood"]).max())
        if not difference <= MAX_LIKELIHOOD_DIFFERENCE:
            raise RuntimeError(f"The log likelihoods of {self.name} differ by {difference:.3g}.")
        return reference | {"likelihood_difference": difference}

    def _run_own_method(self, method: str) -> dict:
        record = {"is_finished": True}
        if method in FIT_METHODS:
            sample = partial(sample_posterior, surrogate=FIT_METHODS[method])
        else:
            name = self.options.task
            solve_count, steps = STANDARD_BUDGETS[name]
            posterior, seconds = load_or_train_from_task(name, self.task, solve_count, steps)
            record |= {"training_solves": solve_count, "training_seconds": seconds}
            sample = partial(refine, posterior, surrogate=REFINE_METHODS[method])
        # This call completes the lazy imports, since the peers' times also exclude imports.
        toy_task = get_task("toy")
        sample_posterior(toy_task, toy_task.get_observation(1), 100, seed=0)
        initial_count = self.task.solve_count
        result, seconds = time_call(
            lambda: sample(self.task, self.x_o, TARGET_ESS, seed=self.index)
        )
        return record | {
            "solves": self.task.solve_count - initial_count,
            "seconds": seconds,
            "ess": result.ess,
            "log_evidence": result.log_evidence,
            "algorithm": result.method,
            "mean": result.samples.mean(0).tolist(),
            "sd": result.samples.std(0).tolist(),
        }


def format_errors(result: dict, reference: dict) -> str:
    """Format the largest errors of a mean and of an sd, and the error of the log evidence."""
    mean_errors = np.abs(np.subtract(result["mean"], reference["mean"]) / reference["sd"])
    sd_ratios = np.divide(result["sd"], reference["sd"])
    text = f"{mean_errors.max():.2f}; {np.maximum(sd_ratios, 1 / sd_ratios).max():.2f}"
    if "log_evidence" in result:
        text += f"; {result['log_evidence'] - reference['log_evidence']:+.2f}"
    return text


def format_total_cost(result: dict) -> str:
    """Extrapolate one run to many data sets, counting training and compilation once."""
    compilation_seconds = result.get("compilation_seconds", 0)
    solve_count = result.get("training_solves", 0) + EXTRAPOLATED_SET_COUNT * result["solves"]
    seconds = compilation_seconds + result.get("training_seconds", 0)
    seconds += EXTRAPOLATED_SET_COUNT * (result["seconds"] - compilation_seconds)
    return f"{format_number(solve_count)}; {format_number(seconds)}"


def format_result(result: dict, reference: dict) -> dict[str, str]:
    """Return the table's entries for one method."""
    entries = {"Solves": format_number(result["solves"], 3)}
    if not result["is_finished"]:
        return entries | {"Seconds": f"Unfinished after {format_number(result['seconds'])}"}
    return entries | {
        "ESS": f"{result['ess']:,.0f}" if result.get("ess") else "",
        "Seconds": format_number(result["seconds"]),
        "Errors": format_errors(result, reference),
        f"{EXTRAPOLATED_SET_COUNT} sets": format_total_cost(result),
    }


def compare_methods(comparison: Comparison, methods: list[str]) -> None:
    """Run or load each method, and save a table of their costs and errors."""
    results = {method: comparison.load_result(method) for method in methods}
    reference = comparison.load_result("reference")
    print(
        f"{comparison.name}: the reference has an ESS of {reference['ess']:,.0f}, a Pareto k of "
        f"{reference['pareto_k']:.2f} and a log evidence of {reference['log_evidence']:.3f}"
    )
    rows = [
        {"Method": LABELS[method]} | format_result(result, reference)
        for method, result in results.items()
    ]
    save_table(f"samplers-{comparison.name}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["seir", "darcy"])
    parser.add_argument("--observations", type=int, nargs="+", default=[3])
    parser.add_argument("--methods", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--timeout", type=float, default=300, help="a peer's CPU seconds")
    parser.add_argument("--results", type=Path, default=OUTPUT_DIRECTORY / "results")
    options = parser.parse_args()
    start_benchmark()
    for index in options.observations:
        compare_methods(Comparison(options, index), list(dict.fromkeys(options.methods)))


if __name__ == "__main__":
    main()
