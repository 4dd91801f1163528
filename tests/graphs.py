"""Small expression graphs that cover every axis operation, for the gradient and native code tests."""

import numpy as np

from pgmcli.expr.graph import Axis, get_shape, iota, make_data, make_input
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops import indexing as along
from pgmcli.expr.ops.scan import scan

rng = np.random.default_rng(5)
rows, groups, pair = Axis("rows", 13), Axis("groups", 5), Axis("pair", 2, static=True)
s, u, g, w, m = (
    make_input(name, axes)
    for name, axes in [("s", []), ("u", [rows]), ("g", [groups]), ("w", [pair]), ("m", [groups, pair])]
)
INPUTS = [s, u, g, w, m]
x = make_data(rng.normal(size=13), [rows])
group = make_data(rng.integers(0, 5, 13), [rows])
design = make_data(rng.normal(size=(13, 5)), [rows, groups])
lagged_u = along.take(u, {rows: iota(rows) - 1})


def build_kalman_filter(reverse):
    mean, variance = scan(
        rows, [s, 1.0], lambda a, v: [a + v / (v + 1) * (u - a), v / (v + 1) + ops.exp(s)], reverse
    )
    return mean * x + ops.log(variance)


GRAPHS = {
    "line": (x - s * u) ** 2,
    "look-up": along.take(g, {groups: group}) * u,
    "two look-ups": along.take(m, {groups: group, pair: x > 0}) * x,
    "look-up by a variable": along.take(g, {groups: ops.floor(abs(u) * 2)}) * s,
    "neighbours": ops.where(iota(rows) > 0, (u - lagged_u) ** 2, 0),
    "matrix product": ops.softplus(along.reduce_sum(design * g, [groups]) + s),
    "centred": (u - along.reduce_sum(u, [rows]) / 13) ** 3,
    "sum by group": ops.exp(along.scatter_add(u * x, {groups: group}, [rows])) * g,
    "sum by group, of pairs": along.scatter_add(u * w, {groups: group}, [rows]) * m,
    "log-sum-exp": along.logsumexp(u * g + x, [groups]),
    "log-sum-exp over rows": along.logsumexp(u * w, [rows]) * w,
    "largest": along.reduce_max(u * g, [rows]),
    "product": along.reduce_prod(m + 2, [groups]),
    "running sum": along.cumulative_sum(u * w, rows) ** 2,
    "stack": along.stack([s, u * s], pair) * w,
    "untaken branch": ops.where(u > 0, ops.sqrt(u) * ops.log(u), s * u),
    "sum of logs": along.reduce_axes("sum_log", ops.exp(200 * u), [rows]),
    "sum of log1p": along.reduce_axes("sum_log1p", ops.exp(u * s), [rows]),
    "scan": build_kalman_filter(False),
    "reversed scan": build_kalman_filter(True),
    "scan of a vector": scan(rows, [w], lambda a: [ops.sigmoid(along.reduce_sum(a, [pair]) * w + u)])[0],
}


def generate_inputs(point_count, seed=0):
    rng = np.random.default_rng(seed)
    return {v: rng.normal(scale=0.8, size=(point_count, *get_shape(v.axes))) for v in INPUTS}
