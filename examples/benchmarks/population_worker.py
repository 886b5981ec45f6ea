"""Run NumPyro's NUTS on a theophylline study, in the environment of `make samplers-env`.

Usage: population_worker.py STUDY.npz DRAWS.npz PARAMETERIZATION SEED TARGET_ESS TIMEOUT
"""

import os
import sys
import time
from functools import partial

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # XLA starts one thread per core.

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import numpyro  # noqa: E402
from numpyro.distributions import HalfNormal, LogNormal, Normal  # noqa: E402

WARMUP_COUNT = 500
CHUNK_SIZE = 250
#: Whether the effects on lKe, lKa and lCl are centered. The data determine only the last two well.
PARAMETERIZATIONS = {"noncentered": [0.0, 0.0, 0.0], "mixed": [0.0, 1.0, 1.0]}


def define_model(study: dict, is_centered: np.ndarray) -> None:
    hours, dose, measured = (study[name] for name in ("Time", "Dose", "conc"))
    typical = numpyro.sample("typical", Normal(np.array([-2.5, 0.5, -3]), np.array([0.5, 1, 0.5])))
    noise_sd = numpyro.sample("noise_sd", LogNormal(-0.5, 0.5))
    sds = numpyro.sample("sds", HalfNormal(np.full(3, 0.5)))
    center = is_centered * typical
    effects = numpyro.sample("effects", Normal(center, sds**is_centered).expand([len(hours), 3]))
    groups = typical + sds ** (1 - is_centered) * (effects - center)
    numpyro.deterministic("population", jnp.concatenate([typical, noise_sd[None], sds]))
    ke, ka, clearance = jnp.exp(numpyro.deterministic("groups", groups)).T[..., None]
    decay = jnp.exp(-ke * hours) - jnp.exp(-ka * hours)
    prediction = dose * ke * ka / (clearance * (ka - ke)) * decay
    numpyro.sample("conc", Normal(prediction, noise_sd), obs=measured)


def main() -> None:
    """Extend one chain until it has the target ESS, or has exceeded the timeout in CPU seconds."""
    study_path, draws_path, parameterization, *numbers = sys.argv[1:]
    seed, target_ess, timeout = map(int, numbers)
    start_time = time.process_time()
    is_centered = np.array(PARAMETERIZATIONS[parameterization])
    model = partial(define_model, dict(np.load(study_path)), is_centered)
    # From the default start, a chain may stay in the mirror mode, where ke and ka are exchanged.
    kernel = numpyro.infer.NUTS(model, init_strategy=numpyro.infer.init_to_median)

    def take_step(state, _):
        state = kernel.sample(state, (), {})
        sites = kernel.postprocess_fn((), {})(state.z)
        return state, (sites["population"], sites["groups"], state.diverging)

    # Without jit, NumPyro's initialization would compile each operation separately.
    state = jax.jit(lambda key: kernel.init(key, WARMUP_COUNT, None, (), {}))(jax.random.key(seed))
    sample_chunk = (
        jax.jit(partial(jax.lax.scan, take_step, length=CHUNK_SIZE)).lower(state).compile()
    )
    compilation_seconds = time.process_time() - start_time
    chunks = []
    ess = 0.0
    while not chunks or (ess < target_ess and time.process_time() - start_time < timeout):
        state, outputs = sample_chunk(state)
        if int(state.i) > WARMUP_COUNT:
            chunks.append(list(map(np.asarray, outputs)))
            population = np.concatenate([chunk[0] for chunk in chunks])
            ess = numpyro.diagnostics.effective_sample_size(population[None]).min()
    seconds = time.process_time() - start_time
    population, groups, is_divergent = map(np.concatenate, zip(*chunks, strict=True))
    np.savez(
        draws_path,
        population=population[None],
        groups=groups[None],
        seconds=seconds,
        compilation_seconds=compilation_seconds,
        divergence_count=is_divergent.sum(),
    )


if __name__ == "__main__":
    main()
