"""Compare sbi_cfmtr with sbi's NPE, FMPE and MCMC, and with BayesFlow, on a task with a likelihood.

Models and results are cached, so a run resumes and each slow baseline is trained once.
"""

import argparse
from itertools import product, starmap
from pathlib import Path

from accuracy import compare_accuracy
from common import OUTPUT_DIRECTORY, start_benchmark
from methods import LABELS, Run, load_or_train_method
from observation import McmcSettings, compare_posteriors
from speed import compare_speed

from sbi_cfmtr import get_task
from sbi_cfmtr.transport import METHODS


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["accuracy", "speed", "observation"])
    parser.add_argument("task", help="the name of a registered task")
    parser.add_argument("--budgets", type=int, nargs="+", default=[10_000], help="solve counts")
    parser.add_argument("--methods", choices=LABELS, nargs="*", default=list(LABELS))
    parser.add_argument(
        "--steps", type=int, nargs="+", default=[None], help="training steps of sbi_cfmtr"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=OUTPUT_DIRECTORY / "results",
        help="the directory for JSON files and plots",
    )
    accuracy = parser.add_argument_group("accuracy")
    accuracy.add_argument("--sets", type=int, default=2048, help="the number of evaluation sets")
    observation = parser.add_argument_group("observation")
    observation.add_argument("--index", type=int, default=3, help="the observation, from 1 to 10")
    observation.add_argument(
        "--transport", choices=METHODS, nargs="*", default=[], help="transport methods to add"
    )
    observation.add_argument("--chains", type=int, default=100, help="MCMC chains; 0 skips MCMC")
    observation.add_argument("--length", type=int, default=600, help="draws per MCMC chain")
    return parser


def main() -> None:
    parser = create_parser()
    options = parser.parse_args()
    start_benchmark()
    task = get_task(options.task)
    result_directory = options.results / options.task
    runs = list(starmap(Run, product(options.methods, options.budgets, options.steps)))
    if options.study == "accuracy":
        compare_accuracy(options.task, task, runs, options.sets, result_directory)
        return
    if len(options.budgets) > 1 or len(options.steps) > 1:
        parser.error(f"{options.study} takes one value of --budgets and one of --steps.")
    models = {run.method: load_or_train_method(run, options.task, task) for run in runs}
    if options.study == "speed":
        compare_speed(options.task, task, models)
    else:
        mcmc = McmcSettings(chain_count=options.chains, chain_length=options.length)
        compare_posteriors(task, models, options.transport, options.index, mcmc, result_directory)


if __name__ == "__main__":
    main()
