"""Draw independent samples, by variable elimination or from a fully marginalised model."""

from dataclasses import replace
from functools import partial

import numpy as np

from pgmcli.discrete.solver import ImpossibleEvidenceError
from pgmcli.expr.graph import Array
from pgmcli.infer.chains import CHAIN_COUNT, Chains, DiscretePosterior, choose_draw_count
from pgmcli.infer.mcmc.driver import SamplingLoop
from pgmcli.optimise.multistart.modes import ZeroDensityError
from pgmcli.rewrite.plan import make_exact_plan
from pgmcli.runtime.budget import Budget
from pgmcli.target.discrete import DiscreteVariables, MixedTarget
from pgmcli.target.protocols import Target
from pgmcli.target.recovery import compute_batch_size
from pgmcli.target.reported import select_reported_nodes

MIN_EXACT_DRAWS, MIN_DIRECT_DRAWS = 1000, 250  # per chain
VALIDATED_DRAWS = 256


def solve_exact(target: MixedTarget, budget: Budget, rng: np.random.Generator) -> Chains:
    """Solve `target` by variable elimination. Raise `ZeroDensityError` if the data are impossible."""
    plan, start_time = target.plan, budget.deadline.elapsed
    has_states = bool(plan.state_ranges)
    discrete = target.discrete_variables if has_states else DiscreteVariables(make_exact_plan(plan.model))
    solver = discrete.solver
    draw_count = CHAIN_COUNT * choose_draw_count(budget.ess_targets[-1], MIN_EXACT_DRAWS)
    try:
        marginals = zip(solver.compute_marginals(), discrete.cardinalities, strict=True)
    except ImpossibleEvidenceError:
        raise ZeroDensityError(discrete.min_values[None, : plan.dimension_count].astype(float)) from None
    points = _draw_points(target, draw_count, rng)
    primary = target.draw_primary_values(points, rng).reshape(CHAIN_COUNT, draw_count // CHAIN_COUNT, -1)
    all_reported = select_reported_nodes(plan.model, plan.ranges)[1]
    nodes = (reported.node for reported in all_reported)
    derived_names = [node.name for node in nodes if node.variable is None and node.expr.is_variable]
    notes = tuple(f"derived nodes, such as `{name}`, have Monte Carlo error" for name in derived_names[:1])
    probabilities = discrete.split_marginals(np.concatenate([row[:size] for row, size in marginals]))
    modes = discrete.split_assignment(solver.find_map_assignment())
    discrete_posterior = DiscretePosterior(probabilities, modes, solver.compute_log_z())
    points = points.reshape(CHAIN_COUNT, draw_count // CHAIN_COUNT, plan.dimension_count)
    seconds, draw_more = budget.deadline.elapsed - start_time, partial(_draw_points, target, draw_count, rng)
    chains = Chains(target, "exact", points, primary, seconds, draw_more)
    return replace(chains, discrete_posterior=discrete_posterior, notes=notes)


def _draw_points(target: MixedTarget, draw_count: int, rng: np.random.Generator) -> Array:
    """Draw the plan's remaining latents, if any, and record arguments that are outside their domains."""
    if not target.plan.state_ranges:
        target.log_density(np.empty((1, 0)))
        return np.empty((draw_count, 0))
    discrete, batch_draws = target.discrete_variables, 4 * compute_batch_size(target.plan.dimension_count)
    batch_sizes = (min(batch_draws, draw_count - start) for start in range(0, draw_count, batch_draws))
    batches = (discrete.min_values + discrete.solver.draw_assignments(size, rng) for size in batch_sizes)
    points = np.concatenate([batch.astype(discrete.storage_dtype) for batch in batches])
    target.check_random_states(points[:VALIDATED_DRAWS], rng)
    return points


class _EmptySampler:
    """A sampler with no coordinates; the sampling loop draws the primary parameters itself."""

    chain_count = CHAIN_COUNT
    walker_count = 1
    state_key = checkpointed = ()

    def __init__(self, target: Target) -> None:
        self.step_cost = CHAIN_COUNT * (target.cost + 100)

    def draw_samples(self, draw_count: int, thin: int) -> Array:
        return np.zeros((1, CHAIN_COUNT, 1, draw_count))


def sample_direct(target: Target, budget: Budget, rng: np.random.Generator) -> Chains:
    """Sample a `target` with no coordinates. Raise `ZeroDensityError` if the data are impossible."""
    if not np.isfinite(target.log_density(np.empty((1, 0)))[0]):
        raise ZeroDensityError(np.empty((1, 0)))
    loop = SamplingLoop(target, _EmptySampler(target), budget, rng)
    result = loop.run_until_converged(choose_draw_count(budget.ess, MIN_DIRECT_DRAWS))
    return result.to_chains("direct", budget.deadline)
