"""Recurrences along an axis.

The body of a scan is an ordinary graph over `Carry` leaves, which represent the state before a step. A node's
`carries` are the leaves that it depends on and that no scan has bound yet. Scans do not nest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pgmcli.expr.graph import Axis, Expr, Op, Operand, intern_node, merge_axes, substitute, to_expr, toposort


class Carry(Op):
    pass


def make_carry(*axes: Axis) -> Expr:
    node = Expr(Carry(), (), merge_axes(axes))
    node.carries = frozenset([node])
    return node


@dataclass(frozen=True)
class Scan(Op):
    """A recurrence whose arguments are the initial states, then the next states. `State` reads it."""

    axis: Axis
    carries: tuple[Expr, ...]
    reverse: bool = False

    def __call__(self, *args: Expr) -> Expr:
        initial_states, next_states = self.split_args(args)
        triples = zip(self.carries, initial_states, next_states, strict=True)
        required_axes = [merge_axes(*(node.axes for node in triple)) for triple in triples]
        if required_axes != [carry.axes for carry in self.carries]:
            widened_carries = tuple(make_carry(*axes) for axes in required_axes)
            next_states = substitute(next_states, dict(zip(self.carries, widened_carries, strict=True)))
            return Scan(self.axis, widened_carries, self.reverse)(*initial_states, *next_states)
        node = intern_node(self, args, ())
        node.carries = node.carries.difference(self.carries)
        return node

    def split_args(self, args: Sequence[Expr]) -> tuple[Sequence[Expr], Sequence[Expr]]:
        return args[: len(self.carries)], args[len(self.carries) :]

    def partition_body(self, node: Expr) -> tuple[list[Expr], list[Expr]]:
        """Return the loop body of `node` in topological order, and the outer nodes that it captures."""
        nodes = toposort(self.split_args(node.args)[1], lambda subnode: bool(subnode.carries))
        return [n for n in nodes if n.carries], [n for n in nodes if not n.carries]


@dataclass(frozen=True)
class State(Op):
    """The history of state `index` of a scan: its value before each step."""

    index: int

    def __call__(self, *args: Expr) -> Expr:
        scan_op = args[0].op
        assert isinstance(scan_op, Scan)
        return intern_node(self, args, scan_op.carries[self.index].axes)


def get_states(node: Expr) -> list[Expr]:
    return [State(index)(node) for index in range(len(node.args) // 2)]


def scan(
    axis: Axis, initial_values: Sequence[Operand], step: Callable[..., Sequence[Expr]], reverse: bool = False
) -> list[Expr]:
    """Return the states before each step along `axis`. `step` maps states to the next states."""
    initial_states = [to_expr(value) for value in initial_values]
    state_axes = [merge_axes([axis], value.axes) for value in initial_states]
    while True:  # `step` must receive every axis of a state, or its gathers would be simplified away
        carries = tuple(make_carry(*axes) for axes in state_axes)
        next_states = step(*carries)
        widened_axes = [merge_axes(axes, x.axes) for axes, x in zip(state_axes, next_states, strict=True)]
        if widened_axes == state_axes:
            return get_states(Scan(axis, carries, reverse)(*initial_states, *next_states))
        state_axes = widened_axes
