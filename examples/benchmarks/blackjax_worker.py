"""Run BlackJAX's SVGD on the double banana, in the environment of the compared libraries.

The arguments are a file of initial particles, the observed value, Adam's learning rate and the
output file, for the particles and the CPU seconds, without compilation, at every tenth step.
"""

import sys
import time

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax

STEP_COUNT = 500
STEPS_PER_RECORD = 10
NOISE_SD = 0.3


def main() -> None:
    input_path, observed_text, learning_rate_text, output_path = sys.argv[1:]
    observed = float(observed_text)

    def compute_log_density(theta: jax.Array) -> jax.Array:
        prediction = jnp.log((1 - theta[0]) ** 2 + 100 * (theta[1] - theta[0] ** 2) ** 2)
        return -(((prediction - observed) / NOISE_SD) ** 2 + theta @ theta) / 2

    svgd = blackjax.svgd(jax.grad(compute_log_density), optax.adam(float(learning_rate_text)))
    take_step = jax.jit(svgd.step)
    state = svgd.init(jnp.asarray(np.load(input_path)))
    jax.block_until_ready(take_step(take_step(state)))  # Compile before the timing starts.
    particles = []
    seconds = []
    start_time = time.process_time()
    for _ in range(STEP_COUNT // STEPS_PER_RECORD):
        for _ in range(STEPS_PER_RECORD):
            state = take_step(state)
        particles.append(np.asarray(state.particles))
        seconds.append(time.process_time() - start_time)
    np.savez(output_path, particles=particles, seconds=seconds)


if __name__ == "__main__":
    main()
