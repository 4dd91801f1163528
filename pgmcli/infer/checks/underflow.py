"""Detect a posterior that is truncated where a valid argument underflows or overflows to NaN."""

from collections.abc import Iterator, Sequence

import numpy as np

from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, find_dependents, find_inputs, substitute, toposort
from pgmcli.expr.ops.arithmetic import equal
from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains
from pgmcli.rewrite import Plan
from pgmcli.runtime.budget import Budget
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.evaluator import unpack_values
from pgmcli.target.recovery import pool_draws

MAX_CHECKED_POINTS, REFERENCE_DRAWS = 4, 64
PATH_FRACTIONS = np.linspace(0, 1, 33)[:, None]


def check_underflow(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    """Yield a failure for each node with a NaN argument near the draws of `chains`."""
    target, draws = chains.target, chains.points
    assert isinstance(target, CompiledTarget)
    plan, invalid_points = target.plan, target.domain_errors.get_rejected_points()
    if not len(invalid_points) or plan.method:
        return
    low, high = draws.min(axis=(0, 1)), draws.max(axis=(0, 1))
    offsets = np.abs(invalid_points - (low + high) / 2) / (high - low)
    distances = np.nan_to_num(offsets, nan=np.inf).max(axis=1, initial=0)
    nearest_indices = np.argsort(distances)[:MAX_CHECKED_POINTS]
    nearest_points = invalid_points[nearest_indices[distances[nearest_indices] <= 1]]
    for node in plan.model.random_nodes if len(nearest_points) else ():
        exprs = substitute(_find_sampled_subexpressions(node.dist.get_arguments(), plan), plan.values)
        validity_exprs = [equal(x, x) | node.exempt_mask for x in exprs if plan.ranges(x) is not None]
        nan_mask = np.zeros(len(nearest_points), bool)
        for valid_mask in evaluate(validity_exprs, unpack_values(nearest_points, plan.free_variables)):
            nan_mask |= ~valid_mask.reshape(len(valid_mask), -1).all(axis=1)
        if nan_mask.any() and _has_adjacent_mass(target, nearest_points[nan_mask], draws):
            yield Failure("underflow", (node.name,))


def _find_sampled_subexpressions(arguments: Sequence[Expr], plan: Plan) -> list[Expr]:
    """Return the maximal subexpressions of `arguments` that use no marginalised variable."""
    marginalised = find_dependents(arguments, [v for v in find_inputs(*arguments) if v not in plan.values])
    exprs = toposort(arguments, lambda expr: expr in marginalised)
    return [expr for expr in exprs if expr.is_variable and expr not in marginalised and not expr.carries]


def _has_adjacent_mass(target: CompiledTarget, points: Array, draws: Array) -> bool:
    """Return whether the first finite density from any of `points` to `draws` reaches that of a draw."""
    draws = pool_draws(draws, REFERENCE_DRAWS)
    min_log_density, mean = target.log_density(draws).min(), draws.mean(axis=0)
    paths = (target.log_density(point + PATH_FRACTIONS * (mean - point)) for point in points)
    return any(path[np.isfinite(path).argmax()] >= min_log_density for path in paths)
