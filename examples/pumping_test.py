"""A pumping test: an aquifer's conductivity and storage from drawdowns at two wells.

    python examples/pumping_test.py DATA.csv [--stored]

DATA.csv has the columns distance_m, time_min and drawdown_m. The model, in pumping_model.py,
is that of the Oude Korendijk test (Kruseman and de Ridder).
"""

import argparse

import pumping_model
import torch

from sbi_cfmtr import FMPE_Transformer, read_table, refine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--stored", action="store_true", help="train on 100,000 ragged sets")
    parser.add_argument("--max-rows", type=int, default=80, help="the maximum training row count")
    parser.add_argument("--steps", type=int, help="the number of training steps")
    options = parser.parse_args()
    torch.manual_seed(0)
    task = pumping_model.task(options.max_rows)
    x_o = read_table(options.data, task.schema.columns)

    if options.stored:
        theta, padded_sets = task.get_data(100_000)
        sets = [x[~x.isnan().all(1)] for x in padded_sets]
        inference = FMPE_Transformer(task.get_prior(), design_columns=2)
        inference.append_simulations(theta, sets)
    else:
        inference = FMPE_Transformer.from_task(task, num_simulations=10_000)
    inference.train(steps=options.steps)
    posterior = inference.build_posterior()

    exact = refine(posterior, task, x_o, num_samples=10_000)
    draws_by_method = {"refined": exact.samples}
    if len(x_o) <= options.max_rows:
        draws_by_method["network"] = posterior.sample((10_000,), x=x_o)
    for name, draws in draws_by_method.items():
        conductivity, storage = draws.mean(0)
        conductivity_sd, storage_sd = draws.std(0)
        print(
            f"{name}: k = {conductivity:.2f} ± {conductivity_sd:.2f} m/day, "
            f"Ss = {storage:.3e} ± {storage_sd:.2e} /m"
        )
    print(f"log evidence: {exact.log_evidence:.3f} ± {exact.log_evidence_se:.3f} ({exact.method})")


if __name__ == "__main__":
    main()
