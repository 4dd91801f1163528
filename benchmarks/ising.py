"""Compare the energy's ESS per second on a critical Ising torus, for pgm and single-site Metropolis.

Both are compiled by the same translator, run on one thread, and are timed after warm-up.

Usage: python benchmarks/ising.py [SIDE]
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pgmcli.diagnostics.mcmc import compute_ess
from pgmcli.frontend import load_model
from pgmcli.infer.pipeline import build_inference_plan, infer_posterior
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.native.python_subset.types import Floats, Ints
from pgmcli.native.python_subset.xoshiro import draw_uniform, seed_state
from pgmcli.spec.records import Overrides

CRITICAL_COUPLING = math.log(1 + math.sqrt(2)) / 2
CHAIN_COUNT, SWEEP_COUNT, WARMUP_SWEEPS = 4, 50_000, 10_000  # for the Metropolis baseline
SPEC = """
plates: {{row: {side}, col: {side}}}
nodes:
  spin: {{plate: [row, col], states: [-1, 1]}}
  energy: -mean(spin * (roll(spin, row) + roll(spin, col)), row, col)
factors:
  coupling:
    plate: [row, col]
    log: {coupling} * spin * (roll(spin, row) + roll(spin, col))
report: {{parameters: [energy]}}
sampler: {{method: gibbs, ess: 2000}}
"""


def run_metropolis_sweeps(
    side: int, acceptance: Floats, rng_state: Ints, spins: Ints, energies: Floats
) -> None:
    """Sweep `spins` in row-major order from the all-up state, and store each sweep's energy per site.

    `acceptance` holds the flip probabilities, indexed by the product of a spin and its neighbours' sum.
    """
    energy = -2 * side * side
    for sweep in range(len(energies)):
        for row in range(side):
            row_start = row * side
            previous_row = row_start - side if row > 0 else (side - 1) * side
            next_row = row_start + side if row < side - 1 else 0
            for col in range(side):
                left, right = col - 1 if col > 0 else side - 1, col + 1 if col < side - 1 else 0
                neighbour_sum = (
                    spins[previous_row + col]
                    + spins[next_row + col]
                    + spins[row_start + left]
                    + spins[row_start + right]
                )
                alignment = spins[row_start + col] * neighbour_sum
                if alignment <= 0 or draw_uniform(rng_state) < acceptance[alignment]:
                    spins[row_start + col] = -spins[row_start + col]
                    energy += 2 * alignment
        energies[sweep] = energy / (side * side)


def sample_with_metropolis(side: int) -> tuple[Floats, float]:
    """Return the energies, indexed by `[chain, draw]`, and the sampling time in seconds."""
    run_sweeps, rng, energies = (
        compile_function(run_metropolis_sweeps),
        np.random.default_rng(0),
        np.empty((CHAIN_COUNT, WARMUP_SWEEPS + SWEEP_COUNT)),
    )
    start_time = time.perf_counter()
    for chain_energies in energies:
        run_sweeps(
            side,
            np.exp(-2 * CRITICAL_COUPLING * np.arange(5)),
            seed_state(rng),
            np.ones(side * side, np.int64),
            chain_energies,
        )
    return energies[:, WARMUP_SWEEPS:], (time.perf_counter() - start_time) * SWEEP_COUNT / (
        WARMUP_SWEEPS + SWEEP_COUNT
    )


def sample_with_pgm(side: int) -> tuple[Floats, float]:
    with tempfile.TemporaryDirectory() as directory:
        (spec_path := Path(directory, "ising.yaml")).write_text(
            SPEC.format(side=side, coupling=CRITICAL_COUPLING)
        )
        plan = build_inference_plan(load_model(spec_path, Overrides()), 1)
    posterior = infer_posterior(plan, 1, lambda *_: None).posterior
    if posterior.failures:
        sys.exit(posterior.failures[0])
    return posterior.primary[0].draws[..., 0], posterior.seconds["sample"]


def main(side: int) -> None:
    print(f"{'':12}{'energy':>10}{'draws':>10}{'ESS':>8}{'seconds':>9}{'ESS/s':>9}")
    ess_rates = []
    for name, sampler in (("pgm", sample_with_pgm), ("Metropolis", sample_with_metropolis)):
        energies, seconds = sampler(side)
        ess = compute_ess(energies[None])[0]
        ess_rates.append(ess / seconds)
        print(
            f"{name:12}{energies.mean():10.4f}{energies.size:10,}{ess:8,.0f}{seconds:9.1f}{ess_rates[-1]:9.1f}"
        )
    print(f"ESS per second, pgm / Metropolis: {ess_rates[0] / ess_rates[1]:.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 128)
