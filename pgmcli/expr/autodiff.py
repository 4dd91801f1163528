"""Reverse-mode automatic differentiation, as a graph-to-graph transformation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

from pgmcli.expr.graph import Axes, Expr, drop_axes, find_dependents, substitute, to_expr, toposort
from pgmcli.expr.ops.arithmetic import add_all, logaddexp, mul_no_nan, multiply, negative, where
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import Reduce, reduce_sum, take
from pgmcli.expr.ops.scan import Scan, State, get_states, make_carry


def build_gradient(output: Expr, inputs: Sequence[Expr]) -> list[Expr]:
    """Differentiate the sum of `output` by each of `inputs`. A result may lack axes of its input."""
    sweep = _ReverseSweep(find_dependents([output], inputs))
    sweep.cotangents[output].append(to_expr(1))
    leaves = set(inputs)
    sweep.run(node for node in toposort([output], lambda node: node not in leaves) if not node.carries)
    return [add_all(sweep.cotangents[node]) for node in inputs]


class _ReverseSweep:
    def __init__(self, active_nodes: set[Expr]) -> None:
        self.active_nodes = active_nodes
        self.cotangents: defaultdict[Expr, list[Expr]] = defaultdict(list)
        # Nodes whose adjoint may be 0 at unused elements, where their partial derivatives may be NaN.
        self.masked_nodes: set[Expr] = set()

    def run(self, nodes: Iterable[Expr]) -> None:
        for node in reversed(list(nodes)):
            if node not in self.active_nodes or not node.args:
                continue
            if isinstance(node.op, Scan):
                self._differentiate_scan(node, node.op)
            elif self.cotangents[node] and not isinstance(node.op, State):
                is_masked = node in self.masked_nodes or _is_selection(node)
                for arg, cotangent in self._build_cotangents(node, add_all(self.cotangents[node])):
                    self.cotangents[arg].append(cotangent)
                    if is_masked:
                        self.masked_nodes.add(arg)

    def _build_cotangents(self, node: Expr, adjoint: Expr) -> Iterator[tuple[Expr, Expr]]:
        op = node.op
        partials = op.partials(node, *node.args) if isinstance(op, Operation) and op.partials else None
        for arg_index, arg in enumerate(node.args):
            if arg not in self.active_nodes:
                continue
            broadcast_dims = drop_axes(node.axes, arg.axes)
            if op is where and arg_index:
                branches = (adjoint, 0) if arg_index == 1 else (0, adjoint)
                yield arg, reduce_sum(where(node.args[0], *branches), broadcast_dims)
            elif op is mul_no_nan and arg_index:
                yield arg, _sum_masked_product(where(node.args[0], adjoint, 0), node.args[0], broadcast_dims)
            elif partials and (partial := partials[arg_index]) is not None:
                if node in self.masked_nodes:
                    yield arg, _sum_masked_product(adjoint, to_expr(partial), broadcast_dims)
                else:
                    yield arg, sum_factored(adjoint * partial, broadcast_dims)
            elif (cotangent := op.build_vjp(node, adjoint, arg_index)) is not None:
                yield arg, cotangent

    def _differentiate_scan(self, node: Expr, op: Scan) -> None:
        """Propagate adjoints through the scan `node`, by a linear recurrence in the opposite direction."""
        initial_states, next_states = op.split_args(node.args)
        body, captured_nodes = op.partition_body(node)
        adjoint_carries = tuple(make_carry(*carry.axes) for carry in op.carries)
        body_sweep = _ReverseSweep(self.active_nodes | set(body))
        body_sweep.masked_nodes.update(body)
        for next_state, adjoint in zip(next_states, adjoint_carries, strict=True):
            cotangent = reduce_sum(adjoint, drop_axes(adjoint.axes, next_state.axes))
            body_sweep.cotangents[next_state].append(cotangent)
        body_sweep.run(body)
        history = dict(zip(op.carries, get_states(node), strict=True))
        adjoints = [add_all([*self.cotangents[history[x]], *body_sweep.cotangents[x]]) for x in op.carries]
        zeros = [to_expr(0)] * len(adjoint_carries)
        reverse_scan = Scan(op.axis, adjoint_carries, not op.reverse)(*zeros, *substitute(adjoints, history))
        history |= zip(adjoint_carries, get_states(reverse_scan), strict=True)
        start_index = {op.axis: op.axis.size - 1 if op.reverse else 0}
        adjoints = substitute(adjoints, history)
        for initial_state, carry, adjoint in zip(initial_states, op.carries, adjoints, strict=True):
            reduced_axes = drop_axes(carry.axes, [op.axis, *initial_state.axes])
            self.cotangents[initial_state].append(reduce_sum(take(adjoint, start_index), reduced_axes))
        for arg in captured_nodes:
            self.cotangents[arg] += substitute(body_sweep.cotangents[arg], history)
        self.masked_nodes.update(captured_nodes)


def _is_selection(node: Expr) -> bool:
    """Return whether some elements of the arguments of `node` may not affect its value."""
    if isinstance(node.op, Reduce):
        return node.op.kind == "max"
    return node.op in (where, logaddexp, mul_no_nan) or not isinstance(node.op, Operation)


def _sum_masked_product(adjoint: Expr, partial: Expr, axes: Axes) -> Expr:
    if set(axes).isdisjoint(partial.axes):
        return mul_no_nan(sum_factored(adjoint, axes), partial)
    return reduce_sum(mul_no_nan(adjoint, partial), axes)


def sum_factored(x: Expr, axes: Axes) -> Expr:
    invariant_factor, varying_factor = split_factors(x, axes)
    return invariant_factor * reduce_sum(varying_factor, axes)


def split_factors(x: Expr, axes: Axes) -> tuple[Expr, Expr]:
    """Split the product `x` into a factor that is invariant along `axes` and the remaining factor."""
    if not axes or not _has_invariant_factor(x, axes):
        return to_expr(1), x
    invariant_factor, varying_factor, worklist = to_expr(1), to_expr(1), [x]
    for _ in range(16):  # bounded, since shared subgraphs allow exponentially many factors
        if not worklist:
            break
        factor = worklist.pop()
        if set(axes).isdisjoint(factor.axes):
            invariant_factor = invariant_factor * factor
        elif factor.op is negative:
            invariant_factor = -invariant_factor
            worklist.append(factor.args[0])
        elif factor.op is multiply and any(_has_invariant_factor(arg, axes) for arg in factor.args):
            worklist += factor.args
        else:
            varying_factor = varying_factor * factor
    return invariant_factor, reduce(multiply, worklist, varying_factor)


def _has_invariant_factor(x: Expr, axes: Axes, depth: int = 4) -> bool:
    if set(axes).isdisjoint(x.axes):
        return True
    is_product = depth > 0 and x.op in (multiply, negative)
    return is_product and any(_has_invariant_factor(arg, axes, depth - 1) for arg in x.args)
