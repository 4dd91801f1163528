"""Expresses a plan's objective as a weighted sum of squared affine residuals, if possible."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.distributions import MvNormal
from pgmcli.expr import graph
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axes, Expr, find_inputs, merge_axes, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis
from pgmcli.optimise.nonsmooth import match_sum
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import Factor


class NotQuadraticError(Exception):
    pass


@dataclass(frozen=True)
class SquaredResidual:
    """Adds minus half the sum of `precision * residual^2` to the log density."""

    residual: Expr
    precision: Expr  # constant, and 0 for excluded elements
    axes: Axes


def extract_squares(plan: Plan) -> list[SquaredResidual] | None:
    """Return the non-constant terms of the objective in the free variables, or None if not quadratic."""
    values = plan.values
    if not all(is_affine(value) for value in values.values()):
        return None
    try:
        squares = [square for factor in plan.graph.factors for square in _extract_factor_squares(factor)]
    except NotQuadraticError:
        return None
    if not all(np.all(np.isfinite(p := evaluate_fixed(square.precision)) & (p >= 0)) for square in squares):
        return None
    residuals = graph.substitute([square.residual for square in squares], values)
    return [replace(square, residual=residual) for residual, square in zip(residuals, squares, strict=True)]


def is_affine(root: Expr) -> bool:
    """Return whether `root` has a constant derivative, and no discontinuity or varying condition."""
    for node in graph.toposort([root], lambda node: node.is_variable):
        varying_indices = [i for i, arg in enumerate(node.args) if arg.is_variable]
        if not varying_indices or node.op in (ops.add, ops.subtract, ops.negative, ops.multiply, ops.divide):
            continue
        if isinstance(node.op, Operation):
            if node.op is not ops.where or 0 in varying_indices:
                return False
        elif any(node.op.build_vjp(node, node, i) is None for i in varying_indices):
            return False
    unknowns = find_inputs(root)
    gradients = build_gradient(graph.make_input("adjoint", root.axes) * root, unknowns)
    return set(unknowns).isdisjoint(find_inputs(*gradients))


def _extract_factor_squares(factor: Factor) -> Sequence[SquaredResidual]:
    node = factor.node
    if node and isinstance(node.dist, MvNormal) and factor.log_density.is_variable:
        is_partly_observed = node.observation and node.variable is not None
        if node.ordered_axis or factor.included_mask.literal != 1 or is_partly_observed:
            raise NotQuadraticError
        residual = _whiten_residual(factor.value - node.dist.mu, node.dist)
        return [SquaredResidual(residual, to_expr(1), node.axes)]
    return list(_iter_squares(factor.log_density, to_expr(1), factor.axes))


def _whiten_residual(residual: Expr, dist: MvNormal) -> Expr:
    axes = merge_axes(dist.matrix.axes, [dist.axis, dist.column_axis])
    if dist.matrix.is_variable or len(axes) > 2 or not is_affine(residual):
        raise NotQuadraticError
    try:
        cholesky_factor = np.linalg.cholesky(evaluate_fixed(dist.matrix, axes))
    except np.linalg.LinAlgError:
        raise NotQuadraticError from None
    whitening = cholesky_factor.T if dist.cov is None else np.linalg.inv(cholesky_factor)
    products = graph.make_data(whitening, [dist.column_axis, dist.axis]) * residual
    return rename_axis(reduce_sum(products, [dist.axis]), dist.column_axis, dist.axis)


def _iter_squares(log_density: Expr, weight: Expr, axes: Axes) -> Iterator[SquaredResidual]:
    stack = [(log_density, weight, axes, to_expr(1))]
    while stack:
        node, weight, axes, mask = stack.pop()
        if not node.is_variable:
            continue
        op, args = node.op, node.args
        if op is ops.square or (op is ops.multiply and args[0] is args[1]):
            if not is_affine(args[0]):
                raise NotQuadraticError
            yield SquaredResidual(args[0], ops.where(mask, -2 * weight, 0), axes)
        elif op is ops.add or op is ops.subtract:
            stack.append((args[0], weight, axes, mask))
            stack.append((args[1], weight if op is ops.add else -weight, axes, mask))
        elif op is ops.negative:
            stack.append((args[0], -weight, axes, mask))
        elif op in (ops.multiply, ops.divide) and args[1].is_fixed:
            stack.append((args[0], op(weight, args[1]), axes, mask))
        elif op is ops.multiply and args[0].is_fixed:
            stack.append((args[1], weight * args[0], axes, mask))
        elif op is ops.where and args[0].is_fixed:
            stack.append((args[1], weight, axes, mask & args[0]))
            stack.append((args[2], weight, axes, mask & ~args[0]))
        elif op is ops.where and _is_finiteness_check(args[0]):
            stack.append((args[1], weight, axes, mask & _extract_constant_condition(args[0])))
            stack.append((args[2], weight, axes, mask & ~_extract_constant_condition(args[0])))
        elif summed_axes := match_sum(node, axes):
            stack.append((args[0], weight, merge_axes(axes, summed_axes), mask))
        else:
            raise NotQuadraticError


def _extract_constant_condition(condition: Expr) -> Expr:
    return ops.and_all(conjunct for conjunct in ops.split_conjuncts(condition) if conjunct.is_fixed)


def _is_finiteness_check(condition: Expr) -> bool:
    def is_finiteness_test(conjunct: Expr) -> bool:
        if conjunct.op is ops.logical_or:
            return any(arg.is_variable and _is_finiteness_check(arg) for arg in conjunct.args)
        if conjunct.op is not ops.less or conjunct.args[1].literal != math.inf:
            return False
        magnitude = conjunct.args[0]
        return bool(magnitude.args) and magnitude is abs(magnitude.args[0]) and is_affine(magnitude.args[0])

    return all(is_finiteness_test(term) for term in ops.split_conjuncts(condition) if term.is_variable)
