"""The definition of an element-wise operation: value, derivative, lowering and range rule."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.graph import Array, Expr, Op, Operand, align_axes, intern_node, merge_axes, to_expr

MAX_FLOAT = sys.float_info.max
MIN_FLOAT = math.ulp(0.0)


class Range(NamedTuple):
    """Bounds in exact arithmetic. `MIN_FLOAT` and `MAX_FLOAT` represent open bounds at 0 and infinity."""

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        return self.low >= -MAX_FLOAT and self.high <= MAX_FLOAT


REALS = Range(-MAX_FLOAT, MAX_FLOAT)
RangeRule = Callable[..., Range | None]
PartialsRule = Callable[..., Sequence[Operand | None]]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Instructions:
    """An LLVM IR template, with instructions separated by `;`.

    `{0}` is an argument, `{r}` the result and the prefix of temporaries, `{v}` the vector type, `{b}` its
    mask type, `{s}` its intrinsic suffix, and `{one}` a vector of ones.
    """

    text: str


@dataclass(frozen=True)
class Routine:
    """A call to the vector routine `name` of `native.vector_math.routines`."""

    name: str


@dataclass(frozen=True)
class ScalarCall:
    """A function of doubles in `scipy.special.cython_special` or in libm, called on each lane."""

    library: str  # `scipy` or `libm`
    name: str


@dataclass(frozen=True)
class Expansion:
    """A lowering that rewrites the operation in terms of other operations."""

    formula: Callable[..., Expr]


Lowering = Instructions | Routine | ScalarCall | Expansion


@dataclass(frozen=True, eq=False, repr=False)
class Operation(Op):
    """An element-wise operation.

    `partials(result, *args)` returns one derivative per argument, or None for one that is identically 0.
    `range(*ranges)` bounds the result, and returns None if it may be NaN or is unknown.
    `simplify(*args)` returns a simpler equivalent node, or None.
    `parameters` names the arguments for specs, which can call only operations that define it.
    """

    name: str
    value: Function
    partials: PartialsRule | None
    native: Lowering
    range: RangeRule | None = None
    simplify: Callable[..., Operand | None] | None = None
    parameters: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        assert self.name not in graph.OPERATIONS, f"operation `{self.name}` is already registered"
        graph.OPERATIONS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand) -> Expr:
        args = tuple(map(to_expr, operands))
        literals = [arg.literal for arg in args]
        if None not in literals:
            with np.errstate(all="ignore"):
                return to_expr(float(self.value(*np.array(literals))))
        simplified_node = self.simplify(*args) if self.simplify else None
        if simplified_node is not None:
            return to_expr(simplified_node)
        return intern_node(self, args, merge_axes(*(arg.axes for arg in args)))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        pairs = zip(arrays, node.args, strict=True)
        aligned_arrays = (align_axes(array, arg.axes, node.axes) for array, arg in pairs)
        return np.asarray(self.value(*aligned_arrays), dtype=float)


# Constructors of the operations that specs can call.
define_unary = partial(Operation, parameters=("x",))
define_binary = partial(Operation, parameters=("a", "b"))


def define_monotone(
    name: str, value: Function, partials: PartialsRule | None, native: Lowering, **bounds: Range
) -> Operation:
    """Define a monotonic function of `x`. `bounds` are the `domain` and `image` of `make_monotone_rule`."""
    return define_unary(name, value, partials, native, make_monotone_rule(value, **bounds))


def make_monotone_rule(function: Function, domain: Range = REALS, image: Range = REALS) -> RangeRule:
    """Return the range rule of `function`, which is monotonic on `domain` with values in `image`."""

    def compute_range(x: Range) -> Range | None:
        if x.low < domain.low or x.high > domain.high:
            return None
        return Range(*sorted(min(max(float(function(bound)), image.low), image.high) for bound in x))

    return compute_range


def make_bounded_rule(low: float, high: float) -> RangeRule:
    """Return the range rule of a function that maps all finite arguments into `[low, high]`."""
    return lambda *args: Range(low, high) if all(x.is_finite for x in args) else None


def import_special(name: str) -> Function:
    """Return the function `name` of `scipy.special`, deferring the slow import to the first call."""

    def call_function(*args: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*args)

    return call_function
