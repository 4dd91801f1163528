"""Sample posterior predictive replicates of the observed data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Axis, Expr, find_inputs, get_shape
from pgmcli.expr.ops.indexing import restrict, unravel_indices
from pgmcli.infer.pipeline import InferenceResult
from pgmcli.model import Node
from pgmcli.report.curves.components import compute_fitted_value
from pgmcli.rewrite.step import JointDraws
from pgmcli.target.recovery import pool_draws

MAX_ELEMENTS = 2000
MAX_DRAWS, MIN_DRAWS, BUDGET_NANOSECONDS = 400, 40, 2e7
MAX_JOINT_ELEMENTS = 500  # per draw of a multivariate distribution


class ReplicatesUnavailable(Exception):
    """The node cannot be replicated; the message gives the reason."""


@dataclass(frozen=True)
class Replicates:
    node: Node
    element_indices: NDArray[np.intp]  # evenly spaced among the observed elements
    observed_count: int
    data: Array  # [draw, element]; posterior draws for a censored element (Gelman et al. 2005)
    simulated_data: Array  # [draw, element]
    centre: Array | None  # [element]: the posterior median of the fitted value


def sample_replicates(solution: InferenceResult, node: Node, rng: np.random.Generator) -> Replicates:
    """Sample replicates of `node`, conditional on all latent variables, including per-row ones."""
    recoverer, observation, dist = solution.recoverer, node.observation, node.dist
    assert observation
    if any(model_node.kind == "selection" for model_node in recoverer.plan.model.declared_nodes):
        raise ReplicatesUnavailable("the model has a selection node")
    if node.is_field_member or node.ordered_axis or not dist.is_proper:
        raise ReplicatesUnavailable(f"{node.name} is ordered, improper or in a Markov random field")
    if dist.event_axes and node.size > MAX_JOINT_ELEMENTS:
        reason = f"the joint distribution of {node.name} has {node.size:,} elements"
        raise ReplicatesUnavailable(f"{reason}, which exceeds the limit of {MAX_JOINT_ELEMENTS:,}")
    unobserved_mask = evaluate_fixed(observation.missing_mask | observation.unmodelled_mask, node.axes)
    observed_indices = np.flatnonzero(unobserved_mask == 0)
    if not len(observed_indices):
        raise ReplicatesUnavailable(f"{node.name} has no observed elements")
    indices = observed_indices[:: -(-len(observed_indices) // MAX_ELEMENTS)]
    axes, gather = _make_gather_function(node, indices)
    dist = dist.map_arguments(gather)
    data = gather(node.expr if observation.is_censored else observation.values)
    fitted_value = compute_fitted_value(recoverer.plan.model, node)
    centre = data if fitted_value is None else gather(fitted_value)
    variables = list(find_inputs(data, centre, *dist.get_arguments()))
    cost = recoverer.estimate_cost([*variables, *dist.get_arguments()]) + 20 * len(indices)
    draw_count = int(np.clip(BUDGET_NANOSECONDS / cost, MIN_DRAWS, MAX_DRAWS))
    points, blocks = pool_draws(solution.points, draw_count), []
    batches = recoverer.draw_batches([(v, v.axes) for v in variables], points, rng) if variables else [[]]
    for batch in batches:
        values = {v: array.reshape(-1, *get_shape(v.axes)) for v, array in zip(variables, batch, strict=True)}
        draws = JointDraws(values, len(batch[0]) if batch else draw_count, rng)
        conditional_values = draws.evaluate_exprs([data, centre], axes)
        block = [dist.draw_samples(draws.make_draw_context(axes)), *conditional_values]
        blocks.append(np.reshape(block, (3, draws.draw_count, -1)))
    elements = indices if dist.event_axes else slice(None)
    simulated_data, imputed_data, centres = np.concatenate(blocks, axis=1)[:, :, elements]
    median_centre = None if fitted_value is None else np.median(centres, axis=0)
    return Replicates(node, indices, len(observed_indices), imputed_data, simulated_data, median_centre)


def _make_gather_function(node: Node, flat_indices: NDArray[np.intp]) -> tuple[Axes, Callable[[Expr], Expr]]:
    """Return the axes of the replicates, and a function that restricts an expression to them."""
    if node.dist.event_axes or not node.axes:
        return node.axes, lambda expr: expr
    axis = Axis("replicated", len(flat_indices))
    indices = unravel_indices(flat_indices, node.axes, axis)
    return (axis,), lambda expr: restrict(expr, indices)
