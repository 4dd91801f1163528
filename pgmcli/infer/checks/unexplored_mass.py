"""Detect posterior mass that the draws omit: unvisited modes, uncovered regions and heavy tails."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from pgmcli.diagnostics import psis
from pgmcli.diagnostics.mcmc import split_into_blocks
from pgmcli.distributions import Univariate
from pgmcli.errors import format_names
from pgmcli.expr.analysis.dependence import find_access, scatter_term
from pgmcli.expr.graph import Array, Axis, make_data, substitute
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import logsumexp
from pgmcli.expr.ops.transcendental import cosh, sinh
from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains
from pgmcli.optimise.multistart.modes import MIN_MASS_RATIO, invert_factors
from pgmcli.rewrite.marginalise.quadrature import is_unimodal
from pgmcli.runtime.budget import Budget
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.protocols import Target
from pgmcli.target.recovery import pool_draws

REFERENCE_DRAWS, CONDITIONING_DRAWS = 400, 4
GRID_RADIUS, GRID_SIZE = 9, 451  # the grid extends to 4,000 sds, in steps of 4%
MAX_MISSED_MASS = 0.1
MAX_SCANNED_COORDINATES, MAX_SCANNED_NODE_SIZE = 32, 8
SCREENING_DRAWS = 8
SCREENING_OFFSETS: Array = np.array([-30, -10, 10, 30.0])  # sds
SCREENING_THRESHOLD = 0.01  # fraction of the variance per e-fold of the distance
SCAN_OFFSETS: Array = np.sinh(np.linspace(-7, 7, 41)) / 5  # sds, up to 110
SCAN_STAGES = ((32, 1.02), (256, 1.2))  # (draw count, minimum inflation of the sd)
MIN_MISSED_DRAWS = 2  # effective draws; about this many are expected outside any sample's range
COVERAGE_RADIUS = 3.0  # standard deviations within which a Gaussian approximation covers another mode


def check_missed_regions(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    """Yield a failure if warm-up left a region uncovered, or no draw is near a significant mode."""
    points, regions = chains.points, list(chains.missed_regions)
    draws = np.concatenate(points[:, :: 1 + points.shape[1] // 5000])
    if len(chains.modes) > 1 and chains.log_evidence is not None:
        for mode in chains.modes:
            if mode.log_mass > chains.log_evidence + math.log(MIN_MASS_RATIO):
                z_scores = (draws - mode.mean) @ invert_factors(mode.scale_factor).T
                if np.vecdot(z_scores, z_scores).min() > 2 * draws.shape[1] + 10:
                    regions.append(mode)
    if regions:
        low, median, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=0)
        worst_index = int(np.nan_to_num(np.abs(regions[0].point - median) / (high - low)).argmax())
        yield Failure("missed_region", (chains.target.coordinate_names[worst_index],))


def check_uncovered_modes(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    """Yield a failure if an approximation omits significant modes, which Pareto k cannot detect."""
    modes, main_mode = chains.modes, chains.modes[0]
    masses = np.exp([mode.log_mass - main_mode.log_mass for mode in modes])
    uncovered = [index for index in range(1, len(modes)) if chains.mode_distances[index] > COVERAGE_RADIUS]
    if (mass_fraction := float(masses[uncovered].sum() / masses.sum())) > MIN_MASS_RATIO:
        scales = np.linalg.norm(main_mode.scale_factor, axis=1)
        worst_index = int((np.abs(modes[uncovered[0]].point - main_mode.point) / scales).argmax())
        name = chains.target.coordinate_names[worst_index]
        yield Failure("uncovered_modes", (name,), mass_fraction, MIN_MASS_RATIO)


def check_pareto_k(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    """Yield a failure if an approximation's importance ratios have a heavy tail (Yao et al. 2018)."""
    assert chains.pareto_k is not None
    if not chains.pareto_k <= psis.MAX_RELIABLE_K:
        code = "high_pareto_k" if chains.pareto_k < math.inf else "infinite_pareto_k"
        yield Failure(code, (), chains.pareto_k, psis.MAX_RELIABLE_K)


def check_missed_modes(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    """Yield a failure for each plated latent whose full conditional has a mode far from its draws."""
    assert isinstance(chains.target, CompiledTarget)
    recoverer = chains.target.recoverer
    graph, pooled_points = recoverer.plan.graph, pool_draws(chains.points, REFERENCE_DRAWS)
    for sampled_latent in recoverer.plan.sampled_nodes:
        latent, node = sampled_latent.variable, sampled_latent.node
        factors = graph.get_adjacent_factors(latent)
        if not latent.axes or node.is_observed or node.ordered_axis or not isinstance(node.dist, Univariate):
            continue
        if node.dist.is_discrete or node.dist.is_circular or all(is_unimodal(f, latent) for f in factors):
            continue
        accesses = [find_access(factor.log_density, [latent], latent.axes) for factor in factors]
        if None in accesses:
            continue
        (draws,) = recoverer.draw_outputs([(latent, latent.axes)], pooled_points, rng)
        statistics = np.median, np.std, np.min, np.max
        median, sd, low, high = (make_data(statistic(draws, axis=0), latent.axes) for statistic in statistics)
        grid = Axis("node", GRID_SIZE)
        steps = make_data(np.linspace(-GRID_RADIUS, GRID_RADIUS, GRID_SIZE), [grid])
        abscissas = median + sd * sinh(steps)
        pairs = zip(factors, accesses, strict=True)
        log_density = ops.add_all(scatter_term(f.log_density, f.axes, access or {}) for f, access in pairs)
        log_weights = substitute([log_density], {latent: abscissas})[0] + ops.log(cosh(steps))
        log_weights = ops.mask_log_prob(log_weights < np.inf, log_weights)
        is_outside = (abscissas < low - 3 * sd) | (abscissas > high + 3 * sd)
        outer_log_weights = ops.mask_log_prob(is_outside, log_weights)
        outer_mass = ops.exp(logsumexp(outer_log_weights, [grid]) - logsumexp(log_weights, [grid]))
        test_points = pooled_points[:: -(-len(pooled_points) // CONDITIONING_DRAWS)]
        (outer_masses,) = recoverer.draw_outputs([(outer_mass, latent.axes)], test_points, rng)
        missed_mass = np.median(outer_masses, axis=0)
        if len(failed_indices := np.flatnonzero(missed_mass > MAX_MISSED_MASS)):
            all_names, worst_mass = sampled_latent.list_element_names(), float(np.nanmax(missed_mass))
            names = tuple(all_names[index] for index in failed_indices)
            yield Failure("missed_mode", names, worst_mass, MAX_MISSED_MASS, format_names(names, 1))


def check_missed_tails(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    """Yield a failure for each tail that `chains` should have visited at the ESS target, but did not."""
    target, points, ess = chains.target, chains.points, budget.ess_targets[-1]
    node_names = [name.partition("[")[0] for name in target.coordinate_names]
    sizes = Counter(node_names)
    indices = [index for index, node in enumerate(node_names) if sizes[node] <= MAX_SCANNED_NODE_SIZE]
    for index in indices[:MAX_SCANNED_COORDINATES]:
        draws = points[..., index]
        offsets = draws.std() * np.append(0, SCREENING_OFFSETS)
        log_densities = _scan_coordinate(target, pool_draws(points, SCREENING_DRAWS), index, offsets)
        log_variances = log_densities[:, 1:] - log_densities[:, :1] + 3 * np.log(np.abs(SCREENING_OFFSETS))
        if not (log_variances > math.log(SCREENING_THRESHOLD)).any():
            continue
        for draw_count, min_inflation in SCAN_STAGES:
            tail_mass, inflation = _estimate_tail_mass(target, pool_draws(points, draw_count), index, draws)
            if not inflation > min_inflation:
                break
        else:
            if tail_mass * ess > MIN_MISSED_DRAWS:
                name = target.coordinate_names[index]
                yield Failure("missed_tail", (name,), float(tail_mass), MIN_MISSED_DRAWS / ess)


def _estimate_tail_mass(target: Target, points: Array, index: int, draws: Array) -> tuple[float, float]:
    """Return the mass outside the range of `draws`, and the factor by which it inflates their sd.

    The marginal is the mean of the conditional distributions at `points` (Gelfand and Smith 1990).
    """
    sd = draws.std()
    log_densities = _scan_coordinate(target, points, index, sd * SCAN_OFFSETS)
    abscissas = points[:, index, None] + sd * SCAN_OFFSETS
    weights = np.exp(log_densities - log_densities.max(axis=1, keepdims=True)) * np.gradient(SCAN_OFFSETS)
    weights *= ((abscissas < draws.min()) | (abscissas > draws.max())) / weights.sum(axis=1, keepdims=True)
    variance = (weights * ((abscissas - draws.mean()) / sd) ** 2).sum(axis=1).mean()
    return weights.sum(axis=1).mean(), math.sqrt(1 + variance)


def _scan_coordinate(target: Target, points: Array, index: int, offsets: Array) -> Array:
    """Return log densities, `[point, offset]`, with coordinate `index` shifted by each of `offsets`."""
    log_densities = np.empty((len(points), len(offsets)))
    for block in split_into_blocks(len(points), len(offsets) * points.shape[1]):
        shifted_points = points[block, None].repeat(len(offsets), axis=1)
        shifted_points[..., index] += offsets
        results = target.get_lane_kernel()(np.concatenate(shifted_points))
        log_densities[block] = results[:, 0].reshape(-1, len(offsets))
    return np.where(log_densities < math.inf, log_densities, -math.inf)
