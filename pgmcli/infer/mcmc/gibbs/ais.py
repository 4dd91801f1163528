"""Estimate log Z by bidirectional annealed importance sampling (Neal 2001; Grosse et al. 2015).

The annealing path connects the field to the product of its unary tables, whose normaliser is known.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.gibbs import sweep_loops
from pgmcli.infer.mcmc.gibbs.field import GibbsField
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.native.python_subset.types import Ints
from pgmcli.runtime.threads import Mapper

BUDGET_NANOSECONDS = 3e9  # for all runs, from operation counts and not timing
MAX_RUNS, MIN_RUNS = 32, 8
MAX_STEPS, PREFERRED_STEPS, MIN_STEPS = 2000, 1000, 20
MIN_OVERLAP = 1.5  # runs in each direction whose weights are typical of the other direction


@dataclass(frozen=True)
class LogZEstimate:
    log_z: float | None = None
    error: float | None = None
    notes: tuple[str, ...] = ()


def estimate_log_z(field: GibbsField, initial_states: Ints, rng: Generator, mapper: Mapper) -> LogZEstimate:
    """Estimate log Z of `field` from `initial_states`, which are draws from it, `[draw, variable]`."""
    max_total_steps = BUDGET_NANOSECONDS / 2 / field.step_cost
    run_count = min(int(np.clip(max_total_steps / PREFERRED_STEPS, MIN_RUNS, MAX_RUNS)), len(initial_states))
    step_count = min(int(max_total_steps / run_count), MAX_STEPS)
    if step_count < MIN_STEPS:
        note = f"log Z was not estimated: the cost budget allows {step_count} annealing steps, and at least "
        note += f"{MIN_STEPS} are required"
        return LogZEstimate(notes=(note,))
    potentials = field.build_potentials(field.log_potentials)
    soft_potentials, anneal = field.soften_constraints(potentials), compile_function(sweep_loops.anneal_chain)
    exponent = 1 if soft_potentials is potentials else 3  # penalties dominate at small beta
    betas = np.linspace(0, 1, step_count + 1) ** exponent

    def run_bidirectional_ais(state_and_rng: tuple[Ints, Generator]) -> tuple[float, float]:
        """Anneal to beta 0 and back. A sweep at beta 0 is exact, so the two runs are independent."""
        chain = field.create_chain(soft_potentials, *state_and_rng)
        reverse, forward = anneal(field.layout, chain, betas[::-1].copy()), anneal(field.layout, chain, betas)
        chain.potentials = potentials
        return -reverse, forward if field.is_feasible(chain) else math.nan

    selected_states = initial_states[np.arange(run_count) * len(initial_states) // run_count]
    runs = mapper(run_bidirectional_ais, zip(selected_states, rng.spawn(run_count), strict=True))
    reverse, forward = np.array(list(runs)).T
    if np.isnan(forward).any():
        return LogZEstimate(notes=("log Z was not estimated, since annealing ended in forbidden states",))
    unary_log_z = np.logaddexp.reduceat(potentials.unary, field.layout.slots[:-1])
    base_log_z = field.log_constant + float(unary_log_z.sum())
    return _combine_directions(base_log_z + forward, base_log_z + reverse)


def _combine_directions(forward: Array, reverse: Array) -> LogZEstimate:
    """Apply Bennett's (1976) acceptance ratio; `forward` and `reverse` bracket log Z in expectation."""

    def compute_log_terms(log_z: float) -> tuple[Array, Array]:
        return -np.logaddexp(0, log_z - forward), -np.logaddexp(0, reverse - log_z)

    low, high = float(min(forward.min(), reverse.min())), float(max(forward.max(), reverse.max()))
    for _ in range(60):
        log_z = (low + high) / 2
        forward_sum, reverse_sum = map(np.logaddexp.reduce, compute_log_terms(log_z))
        low, high = (log_z, high) if forward_sum > reverse_sum else (low, log_z)
    relative_terms = [np.exp(log_terms - log_terms.max()) for log_terms in compute_log_terms(log_z)]
    error = math.sqrt(sum(terms.var(ddof=1) / terms.mean() ** 2 for terms in relative_terms) / len(forward))
    if forward_sum >= math.log(MIN_OVERLAP):
        return LogZEstimate(log_z, error)
    bounds = f"{forward.mean():.1f} and {reverse.mean():.1f}"
    note = f"the annealing weights have high variance, so log Z is only bounded between about {bounds}"
    return LogZEstimate(log_z, max(error, float(reverse.mean() - forward.mean()) / 2), (note,))
