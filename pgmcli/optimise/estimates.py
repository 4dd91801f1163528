"""Computes the values of the nodes at a mode, and their standard deviations from the Hessian."""

from collections.abc import Mapping

import numpy as np

from pgmcli.distributions import MvNormal
from pgmcli.errors import InputError
from pgmcli.expr.graph import Array, Expr, find_inputs, substitute
from pgmcli.optimise.result import NodeEstimate, Optimum
from pgmcli.rewrite import Plan
from pgmcli.rewrite.gaussian.independent import is_normal
from pgmcli.rewrite.step import JointDraws
from pgmcli.target.evaluator import unpack_values
from pgmcli.target.recovery import Recoverer, compute_batch_size
from pgmcli.target.reported import ReportedNode, select_reported_nodes

MIN_DIFFERENCE_STEP = 1e-5  # in standard deviations; increased if rounding error requires it
MAX_DIFFERENCE_ELEMENTS = 200_000_000  # over all finite differences for one derived node


def compute_latent_values(plan: Plan, point: Array) -> dict[Expr, Array]:
    """Return the continuous latents at `point`, with marginalised ones at their conditional modes."""
    free_draws, values = _build_draws(plan, point[None]), {}
    for block in plan.sampled_nodes:
        (values[block.variable],) = free_draws.evaluate_exprs([block.value], block.variable.axes)
    draws = JointDraws(values, 1, free_draws.rng)
    nodes = {n.variable: n for n in plan.model.latent_nodes if not n.is_observed and not n.dist.is_discrete}
    for step in reversed(plan.steps):
        node = next((nodes[variable] for variable in step.variables if variable in nodes), None)
        if node is None:
            continue
        modes = step.compute_modes()
        if modes is None or not values.keys() >= set(find_inputs(*modes)):
            message = f"`{node.name}` can be marginalised, but its conditional mode has no closed form"
            raise InputError(message, node.location, "use `pgm run`")
        for variable, mode in zip(step.variables, modes, strict=True):
            (values[variable],) = draws.evaluate_exprs([mode], variable.axes)
    return values


def _build_draws(plan: Plan, points: Array) -> JointDraws:
    return JointDraws(unpack_values(points, plan.free_variables), len(points), np.random.default_rng(0))


def compute_estimates(
    recoverer: Recoverer, optimum: Optimum, values: Mapping[Expr, Array]
) -> tuple[NodeEstimate, ...]:
    plan = recoverer.plan
    mode_draws, estimates = JointDraws(dict(values), 1, np.random.default_rng(0)), []
    for entry in select_reported_nodes(plan.model, plan.ranges)[1]:
        expr, axes = entry.output
        if values.keys() >= set(find_inputs(expr)) and entry.node.state_labels is None:
            if recoverer.is_marginalised(expr):
                sd = _compute_conditional_sd(recoverer, entry, mode_draws)
            else:
                sd = _compute_sd(plan, entry, optimum)
            mode = mode_draws.evaluate_exprs([expr], axes)[0].ravel()
            sd = np.where((sd > 0) & ((mode != 0) | (sd > 1e-100)), sd, np.nan)
            estimates.append(NodeEstimate(entry.node.name, mode, sd, entry.flat_indices))
    return tuple(estimates)


def _compute_conditional_sd(recoverer: Recoverer, entry: ReportedNode, mode_draws: JointDraws) -> Array:
    node, moments = entry.node, recoverer.get_conditional_moments(entry.node.expr)
    is_gaussian = node.distribution is None or is_normal(node) or isinstance(node.dist, MvNormal)
    if moments is None or not is_gaussian or not mode_draws.values.keys() >= set(find_inputs(moments[1])):
        return np.zeros(entry.size)
    variance, axes = entry.select_elements(moments[1])
    return np.sqrt(mode_draws.evaluate_exprs([variance], axes)[0].ravel())


def _compute_sd(plan: Plan, entry: ReportedNode, optimum: Optimum) -> Array:
    """Apply the delta method, which at a mode is exact for the curvature in the node's own units."""
    expr, axes = entry.output
    (expr,) = substitute([expr], plan.values)
    node, point, scale_factor = entry.node, optimum.finite_point, optimum.scale_factor

    def evaluate_node(points: Array) -> Array:
        return _build_draws(plan, points).evaluate_exprs([expr], axes)[0].reshape(len(points), -1)

    if expr in plan.free_variables:
        sds = optimum.sd if scale_factor is None else np.linalg.norm(scale_factor, axis=1)
        if sds is not None:
            return evaluate_node(sds[None])[0]
    if scale_factor is None:
        is_elementwise = node.variable is not None and not node.ordered_axis and not node.dist.event_axes
        if optimum.sd is None or not is_elementwise or len(find_inputs(expr)) > 1:
            return np.zeros(entry.size)
        scale_factor = np.nan_to_num(optimum.sd)[:, None]  # each element depends on one coordinate
    if scale_factor.shape[1] * (entry.size + len(point)) > MAX_DIFFERENCE_ELEMENTS:
        return np.zeros(entry.size)
    variance, batch_length = np.zeros(entry.size), compute_batch_size(entry.size + len(point))
    coordinate_sds = np.linalg.norm(scale_factor, axis=1)
    min_steps = 1e6 * np.spacing(np.abs(point))[coordinate_sds > 0] / coordinate_sds[coordinate_sds > 0]
    step = np.clip(min_steps.max(initial=0), MIN_DIFFERENCE_STEP, 0.3)
    for start in range(0, scale_factor.shape[1], batch_length):
        shifts = step * scale_factor.T[start : start + batch_length]
        derivatives = (evaluate_node(point + shifts) - evaluate_node(point - shifts)) / (2 * step)
        variance += np.square(derivatives).sum(axis=0)
    return np.sqrt(variance)
