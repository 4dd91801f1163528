"""An immutable expression graph whose values are indexed by named axes. Equal subgraphs are interned."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
_serial_counter = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    """A named array axis. Its size is compiled in if `static`, and is otherwise a kernel argument."""

    name: str
    size: int
    static: bool = False
    serial: int = field(default_factory=lambda: next(_serial_counter), repr=False)


Axes = tuple[Axis, ...]


def merge_axes(*groups: Iterable[Axis]) -> Axes:
    """Return the union of `groups` in the canonical order of arrays and loop nests: longest axis first."""
    axes = {axis for group in groups for axis in group}
    return tuple(sorted(axes, key=lambda axis: (-axis.size, axis.serial)))


def drop_axes(axes: Iterable[Axis], excluded_axes: Iterable[Axis]) -> Axes:
    excluded_set = set(excluded_axes)
    return tuple(axis for axis in axes if axis not in excluded_set)


def get_shape(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def count_elements(axes: Iterable[Axis]) -> int:
    return math.prod(get_shape(axes))


def align_axes(array: NDArray[Any], axes: Axes, target_axes: Axes) -> NDArray[Any]:
    """Return a view of `array`, `[batch, *axes]`, that broadcasts against `[batch, *target_axes]`."""
    if axes == target_axes:
        return array
    permutation = [0, *(1 + axes.index(axis) for axis in target_axes if axis in axes)]
    shape = [axis.size if axis in axes else 1 for axis in target_axes]
    return array.transpose(permutation).reshape(len(array), *shape)


def broadcast_axes(array: NDArray[Any], axes: Axes, target_axes: Axes) -> NDArray[Any]:
    """Broadcast `array` from `[batch, *axes]` to `[batch, *target_axes]`, without copying."""
    return np.broadcast_to(align_axes(array, axes, target_axes), (len(array), *get_shape(target_axes)))


class Op:
    """The operation of a node. Arrays are `[batch, *axes]`, and a batch size of 1 broadcasts."""

    def __call__(self, *args: Expr) -> Expr:
        """Return the simplified node that applies this operation to `args`."""
        raise NotImplementedError

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        raise NotImplementedError

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        """Return the contribution of `adjoint` to the adjoint of argument `arg_index`, or None if zero."""
        return None


def _make_operator(name: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    """Return the method of a binary operator that applies `OPERATIONS[name]`."""
    if reflected:
        return lambda self, operand: OPERATIONS[name](to_expr(operand), self)
    return lambda self, operand: OPERATIONS[name](self, to_expr(operand))


class Expr:
    """A node of the graph. Construct it by calling an `Op`, never directly."""

    __slots__ = ("__weakref__", "args", "axes", "cached_value", "carries", "is_variable", "op", "serial")
    __array_ufunc__ = None  # makes NumPy scalars defer to the operators below

    def __init__(self, op: Op, args: tuple[Expr, ...], axes: Axes) -> None:
        self.op = op
        self.args = args
        self.axes = axes
        self.serial = next(_serial_counter)  # greater than the serials of `args`
        self.is_variable: bool = isinstance(op, Input) or any(arg.is_variable for arg in args)
        self.carries: frozenset[Expr] = frozenset().union(*(arg.carries for arg in args))  # see `scan`
        self.cached_value: Array | None = None  # of a fixed node, set by `evaluate_fixed`

    @property
    def is_fixed(self) -> bool:
        """Return whether the node depends only on data and constants."""
        return not self.is_variable and not self.carries

    @property
    def literal(self) -> float | None:
        return self.op.value if isinstance(self.op, Constant) else None

    def __repr__(self) -> str:
        return f"<{self.op} on [{', '.join(axis.name for axis in self.axes)}]>"

    def __bool__(self) -> bool:
        raise TypeError("an `Expr` cannot be converted to `bool`; use `where`, `&` or `|`")

    __add__, __radd__ = _make_operator("add"), _make_operator("add", reflected=True)
    __sub__, __rsub__ = _make_operator("subtract"), _make_operator("subtract", reflected=True)
    __mul__, __rmul__ = _make_operator("multiply"), _make_operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_operator("divide", reflected=True)
    __pow__, __rpow__ = _make_operator("power"), _make_operator("power", reflected=True)
    __lt__, __gt__ = _make_operator("less"), _make_operator("less", reflected=True)
    __le__, __ge__ = _make_operator("less_equal"), _make_operator("less_equal", reflected=True)
    __and__, __or__ = _make_operator("and"), _make_operator("or")

    def __neg__(self) -> Expr:
        return OPERATIONS["negative"](self)

    def __abs__(self) -> Expr:
        return OPERATIONS["abs"](self)

    def __invert__(self) -> Expr:
        return OPERATIONS["equal"](self, to_expr(0))


Operand = Expr | float
OPERATIONS: dict[str, Op] = {}  # element-wise operations, which register themselves
_interned_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def intern_node(op: Op, args: tuple[Expr, ...], axes: Axes) -> Expr:
    key = (op, *(arg.serial for arg in args))
    node = _interned_nodes.get(key)
    if node is None:
        node = _interned_nodes[key] = Expr(op, args, axes)
    return node


@dataclass(frozen=True)
class Constant(Op):
    """A compile-time scalar constant."""

    value: float = field(compare=False)
    bits: str  # distinguishes 0.0 from -0.0, and makes NaN equal to itself

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        return np.array([self.value])


@dataclass(frozen=True, eq=False)
class Data(Op):
    """An array passed to a kernel at run time, so that its code is reusable with other data."""

    array: Array = field(repr=False)

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        return self.array[None]


@dataclass(frozen=True)
class Iota(Op):
    """The indices 0, 1, 2, ... along `axis`."""

    axis: Axis

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        return np.arange(self.axis.size, dtype=float)[None]


@dataclass(frozen=True, eq=False)
class Input(Op):
    """An input variable. Instances are distinct even if they have the same `name`."""

    name: str


def to_expr(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    return intern_node(Constant(float(value), float(value).hex()), (), ())


def make_data(array: ArrayLike, axes: Sequence[Axis] = ()) -> Expr:
    """Return a `Data` node for `array`, whose dimensions correspond to `axes` in the given order."""
    values = np.asarray(array, dtype=float).reshape(1, *get_shape(axes))
    return Expr(Data(align_axes(values, tuple(axes), merge_axes(axes))[0]), (), merge_axes(axes))


def iota(axis: Axis) -> Expr:
    return intern_node(Iota(axis), (), (axis,))


def make_input(name: str, axes: Iterable[Axis] = ()) -> Expr:
    return Expr(Input(name), (), merge_axes(axes))


def make_size(axes: Iterable[Axis]) -> Expr:
    """Return the element count of `axes` as a node: a literal if all are static, and otherwise data."""
    axis_tuple = tuple(axes)
    is_static = all(axis.static for axis in axis_tuple)
    return to_expr(count_elements(axis_tuple)) if is_static else _make_size_data(merge_axes(axis_tuple))


@functools.lru_cache(maxsize=256)
def _make_size_data(axes: Axes) -> Expr:
    return make_data(count_elements(axes))


def toposort(roots: Iterable[Expr], should_expand: Callable[[Expr], bool] = lambda node: True) -> list[Expr]:
    """Return the nodes under `roots` in post-order, expanding only those that satisfy `should_expand`."""
    sorted_nodes: list[Expr] = []
    visited: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            sorted_nodes.append(node)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            if node.args and should_expand(node):
                stack += [(arg, False) for arg in reversed(node.args)]
    return sorted_nodes


def find_inputs(*roots: Expr) -> list[Expr]:
    return [node for node in toposort(roots, lambda node: node.is_variable) if isinstance(node.op, Input)]


def find_dependents(roots: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """Return `sources` and every node under `roots` that depends on one of them."""
    dependents = set(sources)
    for node in toposort(roots, lambda node: not node.is_fixed):
        if not dependents.isdisjoint(node.args):
            dependents.add(node)
    return dependents


def rewrite_graph(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `rule` bottom-up to every non-fixed node under `roots`."""
    rewritten: dict[Expr, Expr] = {}
    for node in toposort(roots, lambda node: not node.is_fixed):
        rewritten[node] = node if node.is_fixed else rule(_replace_args(node, rewritten))
    return [rewritten[root] for root in roots]


def substitute(roots: Sequence[Expr], mapping: Mapping[Expr, Expr], expand_fixed: bool = False) -> list[Expr]:
    """Replace all keys of `mapping` simultaneously, descending into fixed nodes only if `expand_fixed`."""
    rewritten: dict[Expr, Expr] = {}
    for node in toposort(roots, lambda node: node not in mapping and (expand_fixed or not node.is_fixed)):
        rewritten[node] = mapping[node] if node in mapping else _replace_args(node, rewritten)
    return [rewritten[root] for root in roots]


def _replace_args(node: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    args = tuple(replacements.get(arg, arg) for arg in node.args)
    return node if args == node.args else node.op(*args)


class ArrayOp(Op):
    """An operation on entire arrays, which has no native code: a kernel calls back into Python for it.

    `evaluate` must not modify `arrays`, and its result for a point must be bitwise independent of the batch.
    """

    def estimate_cost(self, node: Expr) -> float:
        """Estimate the time to evaluate `node` at one point, in nanoseconds."""
        raise NotImplementedError

    def evaluate_into(self, node: Expr, arrays: Sequence[Array], out: Array) -> None:
        """Write the value of `node` to `out`. Kernels call this method; override it to avoid a copy."""
        out[...] = self.evaluate(node, arrays)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        raise NotImplementedError(f"`{self}` has no derivative with respect to argument {arg_index}")
