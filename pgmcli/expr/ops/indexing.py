"""Operations along axes: gathers, scatters, reductions and cumulative sums."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr import graph
from pgmcli.expr.graph import Array, Axes, Axis, Expr, Op, Operand, drop_axes, iota, merge_axes, to_expr
from pgmcli.expr.ops.arithmetic import equal, exp, is_finite, log, log1p, mul_no_nan, where
from pgmcli.expr.ops.elementwise import Expansion, Operation

LOG_SUMS = {"sum_log": log, "sum_log1p": log1p}  # native code accumulates these as products


def to_index(indices: Array, axis: Axis) -> NDArray[np.intp]:
    """Clip `indices` to `axis`. Out-of-range values occur only in unselected branches."""
    return np.fmin(np.fmax(indices, 0), axis.size - 1).astype(np.intp)


def _build_coordinates(axes: Axes, indices: Mapping[Axis, tuple[Expr, Array]], loop_axes: Axes) -> list[Any]:
    """Return an index array for each of `axes` that broadcasts against `[batch, *loop_axes]`.

    `indices` holds the index node and its value for each indexed axis. Other axes are enumerated.
    """
    coordinates = []
    for axis in axes:
        if axis in indices:
            index, array = indices[axis]
            coordinates.append(graph.align_axes(to_index(array, axis), index.axes, loop_axes))
        else:
            coordinates.append(graph.align_axes(np.arange(axis.size)[None], (axis,), loop_axes))
    return coordinates


@dataclass(frozen=True)
class Take(Op):
    """A gather from the first argument. The other arguments are the indices along `axes`."""

    axes: Axes

    def __call__(self, *args: Expr) -> Expr:
        return take(args[0], self.get_indices(args))

    def get_indices[Item](self, args: Sequence[Item]) -> dict[Axis, Item]:
        """Map each of `axes` to its index in `args`, the arguments of a node."""
        return dict(zip(self.axes, args[1:], strict=True))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        indices = self.get_indices(list(zip(node.args, arrays, strict=True)))
        batch_index = np.arange(len(arrays[0])).reshape(-1, *[1] * len(node.axes))
        return arrays[0][batch_index, *_build_coordinates(node.args[0].axes, indices, node.axes)]

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        if arg_index:
            return None
        retained_axes = drop_axes(node.args[0].axes, self.axes)
        return scatter_add(adjoint, self.get_indices(node.args), drop_axes(node.axes, retained_axes))


@dataclass(frozen=True)
class Reduce(Op):
    """A reduction of the first argument along `reduced_axes`: `sum`, `max`, `prod` or one of `LOG_SUMS`.

    A sum may be scattered along `target_axes`; the other arguments are then the target indices of each term.
    """

    kind: str
    reduced_axes: Axes
    target_axes: Axes = ()

    def __call__(self, *args: Expr) -> Expr:
        if self.target_axes:
            return scatter_add(args[0], self.get_indices(args), self.reduced_axes)
        return reduce_axes(self.kind, args[0], self.reduced_axes)

    def get_indices[Item](self, args: Sequence[Item]) -> dict[Axis, Item]:
        """Map each of `target_axes` to its index in `args`, the arguments of a node."""
        return dict(zip(self.target_axes, args[1:], strict=True))

    def get_loop_axes(self, args: Sequence[Expr]) -> Axes:
        return merge_axes(self.reduced_axes, *(arg.axes for arg in args))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        loop_axes = self.get_loop_axes(node.args)
        terms = graph.broadcast_axes(arrays[0], node.args[0].axes, loop_axes)
        if not self.target_axes:
            dimensions = tuple(1 + loop_axes.index(axis) for axis in self.reduced_axes)
            if self.kind == "max":
                return terms.max(axis=dimensions, initial=-math.inf)
            if self.kind == "prod":
                return terms.prod(axis=dimensions)
            return (LOG_SUMS[self.kind].value(terms) if self.kind in LOG_SUMS else terms).sum(axis=dimensions)
        batch_size = max(map(len, arrays))
        batch_index = np.arange(batch_size).reshape(-1, *[1] * len(loop_axes))
        indices = self.get_indices(list(zip(node.args, arrays, strict=True)))
        shape = (batch_size, *graph.get_shape(node.axes))
        coordinates = _build_coordinates(node.axes, indices, loop_axes)
        flat_indices = np.ravel_multi_index((batch_index, *coordinates), shape)
        flat_indices, terms = np.broadcast_arrays(flat_indices, terms)
        return np.bincount(flat_indices.ravel(), terms.ravel(), math.prod(shape)).astype(float).reshape(shape)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        if arg_index:
            return None
        x = node.args[0]
        if self.kind == "sum":
            cotangent = take(adjoint, self.get_indices(node.args))
            return reduce_sum(cotangent, drop_axes(self.get_loop_axes(node.args), x.axes))
        if self.kind in LOG_SUMS:
            return adjoint * (1 / (x if self.kind == "sum_log" else 1 + x))
        if self.kind == "max":
            return where(equal(x, node), adjoint / reduce_sum(equal(x, node), self.reduced_axes), 0)
        is_zero = equal(x, 0)
        cofactor = reduce_prod(where(is_zero, 1, x), self.reduced_axes) / where(is_zero, 1, x)
        return where(equal(reduce_sum(is_zero, self.reduced_axes), is_zero), mul_no_nan(adjoint, cofactor), 0)


@dataclass(frozen=True)
class CumulativeSum(Op):
    axis: Axis
    reverse: bool = False

    def __call__(self, *args: Expr) -> Expr:
        return graph.intern_node(self, args, merge_axes(args[0].axes, [self.axis]))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        terms = graph.broadcast_axes(arrays[0], node.args[0].axes, node.axes)
        dimension = 1 + node.axes.index(self.axis)
        if self.reverse:
            return np.flip(np.flip(terms, dimension).cumsum(dimension), dimension)
        return terms.cumsum(dimension)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        cotangent = CumulativeSum(self.axis, not self.reverse)(adjoint)
        return reduce_sum(cotangent, drop_axes(node.axes, node.args[0].axes))


def _drop_identity_indices(x: Expr, indices: Mapping[Axis, Operand]) -> dict[Axis, Expr]:
    axes = (axis for axis in x.axes if axis in indices and indices[axis] is not iota(axis))
    return {axis: to_expr(indices[axis]) for axis in axes}


def take(x: Expr, indices: Mapping[Axis, Operand]) -> Expr:
    """Gather the elements of `x` at `indices`. Indices that share an axis are paired element-wise."""
    active_indices = _drop_identity_indices(x, indices)
    if not active_indices:
        return x
    if x is iota(x.axes[0]):
        return active_indices[x.axes[0]]
    if isinstance(x.op, Take):
        composed = {axis: take(index, active_indices) for axis, index in x.op.get_indices(x.args).items()}
        return take(x.args[0], active_indices | composed)
    axes = merge_axes(drop_axes(x.axes, active_indices), *(index.axes for index in active_indices.values()))
    return graph.intern_node(Take(tuple(active_indices)), (x, *active_indices.values()), axes)


def restrict(x: Expr, indices: Mapping[Axis, Operand]) -> Expr:
    """Return `take(x, indices)` with the gather pushed to the leaves, to compute only those elements."""
    index_axes = {axis for index in indices.values() for axis in to_expr(index).axes}

    def can_push_down(node: Expr) -> bool:
        if not _drop_identity_indices(node, indices):
            return False
        if isinstance(node.op, Reduce):
            return not node.op.target_axes and {*index_axes, *indices}.isdisjoint(node.op.reduced_axes)
        return isinstance(node.op, Operation)

    rewritten: dict[Expr, Expr] = {}
    for node in graph.toposort([x], can_push_down):
        args = (rewritten[arg] for arg in node.args)
        rewritten[node] = node.op(*args) if can_push_down(node) else take(node, indices)
    return rewritten[x]


def unravel_indices(flat_indices: NDArray[np.intp], axes: Axes, new_axis: Axis) -> dict[Axis, Expr]:
    """Return `take` indices that list the elements at `flat_indices` (C order) along `new_axis`."""
    coordinates = np.unravel_index(flat_indices, graph.get_shape(axes))
    return {axis: graph.make_data(index, [new_axis]) for axis, index in zip(axes, coordinates, strict=True)}


def rename_axis(x: Expr, old_axis: Axis, new_axis: Axis) -> Expr:
    return take(x, {old_axis: iota(new_axis)})


def reduce_axes(kind: str, x: Expr, axes: Iterable[Axis]) -> Expr:
    """Reduce `x` over `axes`, broadcasting it along those that it lacks."""
    sorted_axes = merge_axes(axes)
    missing_axes = drop_axes(sorted_axes, x.axes)
    reduced_axes = drop_axes(sorted_axes, missing_axes)
    if reduced_axes:
        x = graph.intern_node(Reduce(kind, reduced_axes), (x,), drop_axes(x.axes, reduced_axes))
    elif kind in LOG_SUMS:
        x = LOG_SUMS[kind](x)
    if not missing_axes or kind == "max" or (x.literal == 0 and kind != "prod"):
        return x
    if not graph.count_elements(missing_axes):
        return to_expr(kind == "prod")
    size = graph.make_size(missing_axes)
    return x**size if kind == "prod" else size * x


reduce_sum = partial(reduce_axes, "sum")
reduce_prod = partial(reduce_axes, "prod")
reduce_max = partial(reduce_axes, "max")


def reduce_min(x: Expr, axes: Iterable[Axis]) -> Expr:
    return -reduce_max(-x, axes)


def reduce_all(condition: Expr, axes: Iterable[Axis]) -> Expr:
    return ~reduce_max(~condition, axes)


def scatter_add(x: Expr, indices: Mapping[Axis, Expr], reduced_axes: Iterable[Axis]) -> Expr:
    """Sum `x` over `reduced_axes` into the elements at `indices`: a grouped sum."""
    if not indices or x.literal == 0:
        return reduce_sum(x, reduced_axes)
    op = Reduce("sum", merge_axes(reduced_axes), tuple(indices))
    args = (x, *indices.values())
    batch_axes = drop_axes(op.get_loop_axes(args), op.reduced_axes)
    return graph.intern_node(op, args, merge_axes(batch_axes, op.target_axes))


def cumulative_sum(x: Expr, axis: Axis) -> Expr:
    return CumulativeSum(axis)(x)


# The identity, which differentiation treats as a constant. It is used for offsets that cancel.
stop_gradient: Operation = Operation("stop_gradient", lambda x: x, None, Expansion(lambda x: x), lambda x: x)


def logsumexp(x: Expr, axes: Iterable[Axis]) -> Expr:
    reduced_axes = tuple(axes)
    max_value = stop_gradient(reduce_max(x, reduced_axes))
    offset = where(is_finite(max_value), max_value, 0)
    return offset + log(reduce_sum(exp(x - offset), reduced_axes))


def stack(items: Sequence[Operand], axis: Axis) -> Expr:
    return select_item(iota(axis), items)


def select_item(index: Expr, items: Sequence[Operand]) -> Expr:
    """Return the expression that equals `items[index]`."""
    result = to_expr(items[-1])
    for i in reversed(range(len(items) - 1)):
        result = where(equal(index, i), items[i], result)
    return result
