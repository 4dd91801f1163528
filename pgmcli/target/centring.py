"""Estimates the likelihood precision of each hierarchical element, to choose its centring."""

from collections.abc import Mapping
from itertools import takewhile

import numpy as np

from pgmcli.distributions.positive import LogNormal
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, count_elements, find_inputs
from pgmcli.expr.ops.indexing import restrict
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import sum_factors
from pgmcli.rewrite.reparameterise.centring import PseudoObservation
from pgmcli.rewrite.step import JointDraws
from pgmcli.target.evaluator import pack_values, unpack_values
from pgmcli.target.recovery import split_into_batches

MIN_POINTS, MAX_POINTS = 4, 16
MAX_ELEMENTS = 100_000  # factor elements over all points; with more data the points vary less
MAX_OFFSETS = 12
DIFFERENCE_STEP = 1e-4  # relative to the standard deviation of the elements


def recentre_plan(plan: Plan, points: Array) -> tuple[Plan, Array] | None:
    """Return `plan` with its centring fitted at `points`, and `points` in the new coordinates."""
    if not plan.pseudo_observations:
        return None
    rng = np.random.default_rng(0)
    max_size = max(count_elements(factor.axes) for factor in plan.factors)
    point_count = np.clip(MAX_ELEMENTS // max_size, MIN_POINTS, MAX_POINTS)
    with np.errstate(all="ignore"):
        subsample = _compute_node_values(plan, points[:: -(-len(points) // point_count)], rng)
        estimates = {v: _estimate_pseudo_observation(plan, v, subsample) for v in plan.pseudo_observations}
        new_plan, batches = plan.with_pseudo_observations(estimates), []
        for batch in split_into_batches(len(points), plan.dimension_count):
            values = _compute_node_values(plan, points[batch], rng)
            free_values = unpack_values(points[batch], new_plan.free_variables)
            for block in new_plan.sampled_nodes:
                if block.node.variable in plan.pseudo_observations:
                    variable = block.free_variable
                    free_values[variable] = values.evaluate_exprs([block.inverse], variable.axes)[0]
            batches.append(pack_values(new_plan.free_variables, free_values, values.draw_count))
    return new_plan, np.concatenate(batches)


def _compute_node_values(plan: Plan, points: Array, rng: np.random.Generator) -> JointDraws:
    draws = JointDraws(unpack_values(points, plan.free_variables), len(points), rng)
    values = {n.variable: draws.evaluate_exprs([n.value], n.variable.axes)[0] for n in plan.sampled_nodes}
    return JointDraws(values, len(points), rng)


def _estimate_pseudo_observation(plan: Plan, latent: Expr, draws: JointDraws) -> PseudoObservation:
    """Estimate the likelihood's Hessian diagonal with one random probe per draw (Hutchinson 1990)."""
    graph = plan.graph
    children = [f for f in graph.get_adjacent_factors(latent) if f is not graph.get_prior_factor(latent)]
    (score,) = build_gradient(sum_factors(children), [latent])
    is_log_scale = isinstance(graph.latents[latent].dist, LogNormal)

    def evaluate_score(position: Array, node_values: Mapping[Expr, Array] = draws.values) -> Array:
        value = np.exp(position) if is_log_scale else position
        (array,) = evaluate([score], {**node_values, latent: value})
        result = draws.broadcast_array(array, score.axes, latent.axes)
        return result * value if is_log_scale else result

    position = np.log(draws.values[latent]) if is_log_scale else draws.values[latent]
    probe = DIFFERENCE_STEP * (np.nanstd(position) or 1) * draws.rng.choice([-1, 1], position.shape)
    base_score = evaluate_score(position)
    curvature = _zero_nonfinite((base_score - evaluate_score(position + probe)) / probe)
    precision = np.maximum(curvature.mean(axis=0), 0)
    estimate, offset_terms = position.mean(axis=0) + base_score.mean(axis=0) / precision, []
    for offset in _find_offsets(plan, latent, score):
        values = draws.values[offset]
        for index in np.ndindex(values.shape[1:]):
            element, perturbed_values = values[:, *index], values.copy()
            perturbed_values[:, *index] += (step := DIFFERENCE_STEP * (element.std() or 1))
            score_change = evaluate_score(position, {**draws.values, offset: perturbed_values}) - base_score
            sensitivity = _zero_nonfinite(score_change.mean(axis=0) / step / precision)
            offset_terms.append((restrict(offset, dict(zip(offset.axes, index, strict=True))), sensitivity))
            estimate -= sensitivity * element.mean()
    return PseudoObservation(precision, _zero_nonfinite(estimate), tuple(offset_terms))


def _find_offsets(plan: Plan, latent: Expr, score: Expr) -> list[Expr]:
    """Return the earlier unbounded nodes, such as an intercept, that the children of `latent` also read.

    The result is empty if there are several hierarchical nodes, since each would absorb the entire shift.
    """
    latents, inputs = plan.graph.latents, find_inputs(score)
    earlier = [v for v in takewhile(lambda v: v is not latent, latents) if v in inputs]
    offsets = [v for v in earlier if [b.literal for b in latents[v].dist.get_bounds()] == [-np.inf, np.inf]]
    is_within_limit = sum(count_elements(candidate.axes) for candidate in offsets) <= MAX_OFFSETS
    return offsets if is_within_limit and len(plan.pseudo_observations) == 1 else []


def _zero_nonfinite(values: Array) -> Array:
    return np.nan_to_num(values, posinf=0, neginf=0)
