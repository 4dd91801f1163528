"""Dependence analysis: which single element of a variable each element of an expression reads."""

from collections.abc import Iterable

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axes, Axis, Expr, drop_axes, find_dependents, iota, merge_axes, toposort
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import Reduce, Take, scatter_add, take

Access = dict[Axis, Expr]  # the index along each axis of the variable, as a fixed expression


def find_access(root: Expr, variables: Iterable[Expr], axes: Axes) -> Access | None:
    """Return the indices along `axes` at which `root` reads `variables`; None if they are not unique."""
    identity_access = {axis: iota(axis) for axis in axes}
    accesses: dict[Expr, Access] = dict.fromkeys(variables, identity_access)
    dependents = find_dependents([root], accesses)
    if not axes:
        return identity_access
    for node in toposort([root], lambda node: node in dependents):
        if node in dependents and node not in accesses:
            access = _propagate_access(node, [accesses.get(arg) for arg in node.args])
            if access is None:
                return None
            accesses[node] = access
    return accesses.get(root, identity_access)


def _propagate_access(node: Expr, accesses: list[Access | None]) -> Access | None:
    op, source_access = node.op, accesses[0]
    if isinstance(op, Take) and source_access is not None:
        indices = op.get_indices(node.args)
        accesses[0] = {axis: take(index, indices) for axis, index in source_access.items()}
    elif not isinstance(op, Operation | Take | Reduce):
        return None
    first_access, *other_accesses = (access for access in accesses if access is not None)
    index_axes = {axis for index in first_access.values() for axis in index.axes}
    if isinstance(op, Reduce) and not index_axes.isdisjoint(op.reduced_axes):
        return None
    is_fixed = all(index.is_fixed for index in first_access.values())
    return first_access if is_fixed and all(is_same_access(first_access, x) for x in other_accesses) else None


def is_same_access(a: Access, b: Access) -> bool:
    def is_same_index(x: Expr, y: Expr) -> bool:
        axes = merge_axes(x.axes, y.axes)
        is_comparable = x.is_fixed and y.is_fixed and len(axes) == max(len(x.axes), len(y.axes))
        return x is y or (is_comparable and np.array_equal(evaluate_fixed(x, axes), evaluate_fixed(y, axes)))

    return all(is_same_index(a[axis], b[axis]) for axis in a)


def scatter_term(term: Expr, axes: Axes, access: Access) -> Expr:
    """Sum `term` over `axes` into the elements of the variable that `access` indexes."""
    indices = {axis: index for axis, index in access.items() if index is not iota(axis)}
    return scatter_add(term, indices, drop_axes(axes, drop_axes(access, indices)))
