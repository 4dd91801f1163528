"""Run one baseline sampler on one benchmark problem.

Usage: python peer.py numpyro|stanli CASES NAME SEED OUT.npz

OUT.npz receives each primary node's draws, indexed by `[chain, draw, ...]`, and the total seconds of warm-up
and sampling.
"""

import sys
import time
from pathlib import Path

import numpy as np
from problems import PROBLEMS, Problem

CHAIN_COUNT, WARMUP_DRAWS = 4, 1000


def sample_with_stanli(name: str, problem: Problem, data: dict, seed: int) -> tuple[dict, float]:
    import stanli

    stan_path = Path(__file__).with_name("stan") / f"{name}.stan"
    model = stanli.Model(stan_file=str(stan_path), data=data, fast_math=True)
    start_time = time.perf_counter()
    fit = model.sample(
        chains=CHAIN_COUNT, warmup=WARMUP_DRAWS, samples=problem.draw_count, seed=seed, refresh=0
    )
    seconds = time.perf_counter() - start_time
    return {node: fit.draws(node) for node in problem.primary_nodes}, seconds


def sample_with_numpyro(name: str, problem: Problem, data: dict, seed: int) -> tuple[dict, float]:
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS

    numpyro.set_host_device_count(CHAIN_COUNT)
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    import numpyro_models

    model = getattr(numpyro_models, "define_" + name.replace("-", "_"))

    def sample_chain(key: jax.Array) -> dict:
        mcmc = MCMC(NUTS(model), num_warmup=WARMUP_DRAWS, num_samples=problem.draw_count, progress_bar=False)
        mcmc.run(key, **data)
        return {node: mcmc.get_samples()[node] for node in problem.primary_nodes}

    # Compile all chains ahead of time, as one program, to exclude tracing and compilation from the timing.
    keys = jax.random.split(jax.random.key(seed), CHAIN_COUNT)
    sample_chains = jax.pmap(sample_chain).lower(keys).compile()
    start_time = time.perf_counter()
    draws = jax.device_get(sample_chains(keys))
    return draws, time.perf_counter() - start_time


BASELINES = {"stanli": sample_with_stanli, "numpyro": sample_with_numpyro}

if __name__ == "__main__":
    baseline, cases_directory, name, seed, output_path = sys.argv[1:]
    draws, seconds = BASELINES[baseline](
        name, PROBLEMS[name], PROBLEMS[name].load_data(Path(cases_directory)), int(seed)
    )
    np.savez(output_path, seconds=seconds, **draws)
