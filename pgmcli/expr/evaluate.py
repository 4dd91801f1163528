"""The unoptimised NumPy evaluator, which is the reference implementation for native code."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.graph import Array, Axes, Expr, broadcast_axes, drop_axes, get_shape, merge_axes, toposort
from pgmcli.expr.ops.scan import Scan, State


def evaluate(roots: Sequence[Expr], values: Mapping[Expr, Array]) -> list[Array]:
    """Evaluate `roots` given `values`, as `[batch, *axes]` arrays. A fixed root has a batch size of 1."""

    def get_dependencies(node: Expr) -> Sequence[Expr]:
        if node in values or node.cached_value is not None:
            return ()
        if isinstance(node.op, Scan):
            return [*node.op.split_args(node.args)[0], *node.op.partition_body(node)[1]]
        return node.args

    nodes = toposort(roots, lambda node: node not in values and node.cached_value is None)
    dependencies = {node: get_dependencies(node) for node in nodes if not node.carries}
    use_counts = Counter([*roots, *(arg for args in dependencies.values() for arg in args)])
    results: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node, args in dependencies.items():
            if node in values:
                results[node] = values[node]
            elif node.cached_value is not None:
                results[node] = node.cached_value
            elif isinstance(node.op, Scan):
                results[node] = _run_scan(node, node.op, results)
            elif isinstance(node.op, State):
                results[node] = results[args[0]][node.op.index]
            else:
                results[node] = node.op.evaluate(node, [results[arg] for arg in args])
            for arg in args:
                use_counts[arg] -= 1
                if not use_counts[arg]:
                    del results[arg]
    return [results[root] for root in roots]


def evaluate_fixed(node: Expr, axes: Axes | None = None) -> Array:
    """Return the cached value of the fixed `node`, broadcast to `axes` in their order if given."""
    if node.cached_value is None:
        node.cached_value = evaluate([node], {})[0]
    return broadcast_axes(node.cached_value, node.axes, node.axes if axes is None else axes)[0]


def _run_scan(node: Expr, op: Scan, results: Mapping[Expr, Array]) -> list[Array]:
    initial_states, next_states = op.split_args(node.args)
    captured_nodes = op.partition_body(node)[1]
    sources = (*op.carries, *captured_nodes)
    step_inputs = {source: graph.make_input("slice", drop_axes(source.axes, [op.axis])) for source in sources}
    step_outputs = graph.substitute(next_states, step_inputs)
    batch_size = max(len(results[arg]) for arg in (*initial_states, *captured_nodes))
    histories = [np.empty((batch_size, *get_shape(source.axes))) for source in op.carries]

    def broadcast_states(arrays: Sequence[Array], nodes: Sequence[Expr]) -> list[Array]:
        triples = zip(arrays, nodes, op.carries, strict=True)
        return [broadcast_axes(array, state.axes, step_inputs[carry].axes) for array, state, carry in triples]

    def make_step_index(source: Expr, t: int) -> tuple[Any, ...]:
        return (slice(None), *(t if axis is op.axis else slice(None) for axis in merge_axes(source.axes)))

    states = broadcast_states([results[state] for state in initial_states], initial_states)
    for t in range(op.axis.size)[:: -1 if op.reverse else 1]:
        step_values = {step_inputs[arg]: results[arg][make_step_index(arg, t)] for arg in captured_nodes}
        for source, history, value in zip(op.carries, histories, states, strict=True):
            history[make_step_index(source, t)] = step_values[step_inputs[source]] = value
        states = broadcast_states(evaluate(step_outputs, step_values), step_outputs)
    return histories
