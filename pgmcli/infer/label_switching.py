"""Prevent label switching in mixtures by restricting the posterior to one labelling."""

import math
from collections.abc import Sequence

import numpy as np

from pgmcli.expr.graph import Array, broadcast_axes
from pgmcli.model import Node
from pgmcli.optimise.multistart.modes import draw_pilot_points, sample_near_mode
from pgmcli.rewrite import Plan, make_plan
from pgmcli.rewrite.symmetry.detection import SymmetryDetector, has_components
from pgmcli.rewrite.symmetry.ordering import OrderingKey, find_ordering_keys, impose_ordering
from pgmcli.rewrite.symmetry.permutations import PointValues, Swap, apply_swap
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.evaluator import pack_values, unpack_values
from pgmcli.target.recovery import PriorSampler, Recoverer

RELABEL_STREAM = 0x6C61626C
TEST_POINTS, FALLBACK_TEST_POINTS = 8, 512
CONFIRMATION_POINTS = 2  # points of each kind that are tested on all rows
MODE_DRAWS = 256
DISPERSION_FACTORS = np.array([2, 4, 8, 8, 16, 32])  # standard deviations
MAX_SEPARATION = 6.0  # standard deviations between components; keys tie above it
LOCATION_BONUS = 1.0  # favours a location key if the mode search separated no components


def break_label_symmetry(plan: Plan, jobs: int) -> Plan:
    """Return `plan` with ordering constraints, or unchanged if no labels can switch."""
    if not plan.dimension_count or not has_components(plan.model):
        return plan
    recoverer = Recoverer(plan, jobs)
    symmetry = SymmetryDetector(plan, recoverer.evaluator)
    if not symmetry.has_candidates:
        return plan
    rng = np.random.default_rng(RELABEL_STREAM)  # fixed, so the labelling is independent of the run's seed
    with np.errstate(all="ignore"):
        test_points = _draw_test_points(recoverer, symmetry, rng)
        if not test_points or not (swaps := symmetry.find_swaps(test_points)):
            return plan
        all_values = recoverer.draw_latents(_unconstrain_values(recoverer, test_points[0]), rng)
        if not (swaps := [swap for swap in swaps if symmetry.is_label_switch(swap, all_values)]):
            return plan
        mode_draws = _sample_dominant_mode(recoverer, symmetry, swaps, rng)
        first_draws = {v: draws[:CONFIRMATION_POINTS] for v, draws in mode_draws.items()}
        typical_points = symmetry.select_valid_points(first_draws) if mode_draws else []
        swaps = symmetry.confirm_swaps(swaps, [*test_points[:CONFIRMATION_POINTS], *typical_points])
        model = plan.model
        named_latents = {v: node for v, node in symmetry.sampled_nodes.items() if node in model.latent_nodes}
        while candidate_keys := list(find_ordering_keys(swaps, named_latents)):
            key = max(candidate_keys, key=lambda key: _score_key(key, recoverer, mode_draws))
            model = impose_ordering(model, key)
            swaps = [swap for swap in swaps if swap not in key.swaps]
    return plan if model is plan.model else make_plan(model)


def _constrain_points(recoverer: Recoverer, points: Array) -> PointValues:
    plan = recoverer.plan
    free_values = unpack_values(points, plan.free_variables)
    arrays = recoverer.evaluator([latent.value for latent in plan.sampled_nodes], free_values)
    values = {}
    for variable, latent, array in zip(plan.graph.latents, plan.sampled_nodes, arrays, strict=True):
        aligned = broadcast_axes(array, latent.value.axes, variable.axes)
        values[variable] = np.broadcast_to(aligned, (len(points), *aligned.shape[1:]))
    return values


def _draw_test_points(
    recoverer: Recoverer, symmetry: SymmetryDetector, rng: np.random.Generator
) -> Sequence[PointValues]:
    """Draw test points from the prior and, since a vague prior can overflow, from a standard normal."""
    plan, test_points = recoverer.plan, []
    for count in (TEST_POINTS, FALLBACK_TEST_POINTS):
        points = PriorSampler(plan).draw_points(count, rng)
        points[::2] = rng.standard_normal(points[::2].shape)
        test_points += symmetry.select_valid_points(_constrain_points(recoverer, points))
        if len(test_points) >= CONFIRMATION_POINTS:
            break
    return test_points[:TEST_POINTS]


def _unconstrain_values(recoverer: Recoverer, values: PointValues) -> Array:
    """Map `values` to sampler coordinates, inverting `_constrain_points`."""
    plan = recoverer.plan
    arrays = recoverer.evaluator([latent.inverse for latent in plan.sampled_nodes], values)
    pairs = zip(plan.sampled_nodes, arrays, strict=True)
    free_values = {n.free_variable: broadcast_axes(x, n.inverse.axes, n.free_variable.axes) for n, x in pairs}
    return pack_values(plan.free_variables, free_values, max(map(len, values.values())))


def _sample_dominant_mode(
    recoverer: Recoverer, symmetry: SymmetryDetector, swaps: Sequence[Swap], rng: np.random.Generator
) -> PointValues:
    """Sample the Laplace approximation at the mode of most mass that a few optimiser runs find."""
    target = CompiledTarget(recoverer, [], recoverer.evaluator.jobs)
    deadline = Deadline(recoverer.plan.model.spec.sampler.max_time)
    mode_draws: PointValues = {}
    points, max_log_mass = draw_pilot_points(target, rng), -math.inf
    for _ in range(len(swaps) + 1):
        draws, log_mass = sample_near_mode(target, points, MODE_DRAWS, rng, deadline)
        if not log_mass > max_log_mass + 1:
            break
        mode_draws, max_log_mass = _constrain_points(recoverer, draws), log_mass
        merged = (_merge_components(symmetry, swap, mode_draws) for swap in swaps)
        points = np.vstack([_disperse_points(_unconstrain_values(recoverer, values)) for values in merged])
    return mode_draws


def _merge_components(symmetry: SymmetryDetector, swap: Swap, mode_draws: PointValues) -> PointValues:
    """Start both components at the more precise one, since optimisation often leaves one empty."""
    merged_values, swapped_values = {}, apply_swap(swap, {v: x[::-1] for v, x in mode_draws.items()})
    for v, draws in mode_draws.items():
        if v in symmetry.unit_variables or symmetry.sampled_nodes[v].dist.event_axes:
            merged_values[v] = (draws + swapped_values[v]) / 2
        else:
            pair = np.stack([draws, swapped_values[v]])
            pair = np.log(pair) if _is_scale(symmetry.sampled_nodes[v]) else pair
            sds = np.nan_to_num(pair.std(axis=1), nan=math.inf)
            merged_values[v] = np.where(sds[0] <= sds[1], draws, swapped_values[v])
    return merged_values


def _disperse_points(points: Array) -> Array:
    """Scale some `points` away from their median, since equal components form a saddle point."""
    median = np.median(points, axis=0)
    return median + DISPERSION_FACTORS[:, None] * (points[: len(DISPERSION_FACTORS)] - median)


def _is_scale(node: Node) -> bool:
    return node.dist.get_bounds()[0].literal == 0


def _score_key(key: OrderingKey, recoverer: Recoverer, mode_draws: PointValues) -> tuple[float, ...]:
    """Rank `key` by separation; ties favour a key that adds no support boundary, then a location."""
    separation = 0.0
    if mode_draws:
        values = np.stack(recoverer.evaluator([quantity.expr for quantity in key.quantities], mode_draws))
        differences = np.diff(values[np.argsort(np.median(values, axis=1))], axis=0)
        separation = float(np.nan_to_num((np.median(differences, axis=1) / differences.std(axis=1)).min()))
    is_location = not _is_scale(key.quantities[0].node)
    score = min(separation + LOCATION_BONUS * is_location, MAX_SEPARATION)
    return score, key.axis is not None, is_location, separation
