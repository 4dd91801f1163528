import math

import numpy as np
import pytest

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.model.plates import get_plate_axes

SPEC = """
data: {t: t.csv}
plates: {k: [a, b], n: 3, c: {columns: x*}, level: {levels: g}}
nodes:
  v: {plate: k, value: [10, 20]}
  w: {plate: [n, k], value: [[1, 2], [3, 4], [5, 6]]}
  result: >-
    %s
"""
TABLE = "x1,x2,g\n1,4,b\n2,5,a\n6,9,b\n"
EXPECTED_VALUES = {
    "-2^2 + 2**3^2 + 7 % 4": 511,
    "1 < 2 < 3 and not 2 == 3": 1,
    "where(x1 > 1, log(x1 - 1), -1)": [-1, 0, math.log(5)],
    "v[g]": [20, 10, 20],
    "w[2, 'b'] + v['a']": 14,
    "w[:, 'a']": [1, 3, 5],
    "w[index(t), g]": [2, 3, 6],
    "v[where(x1 < 2, 'a', 'b')]": [10, 20, 20],
    "sum(w, n)": [9, 12],
    "sum(w, n, k) + size(t)": 24,
    "mean(x1) + sd(x1)": 3 + math.sqrt(7),
    "prod(x1) + min(x1) + max(x2)": 22,
    "cumsum(x1)": [1, 3, 9],
    "softmax(log(v))": [1 / 3, 2 / 3],
    "logsumexp(1000 * v)": 20000,
    "sum(columns(c), c)": [5, 7, 15],
    "sum(stack([x1, 1], k) * v, k)": [30, 40, 80],
    "sum(g == labels(level), t)": [1, 2],
}


@pytest.mark.parametrize("expression", EXPECTED_VALUES)
def test_expression_evaluates_to_expected_value(build_model, expression):
    node = build_model(SPEC % expression, t=TABLE).nodes["result"]
    np.testing.assert_allclose(
        evaluate_fixed(node.expr, get_plate_axes(node.plates)), EXPECTED_VALUES[expression]
    )
