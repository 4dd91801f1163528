import numpy as np
import pytest

from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Axis, make_data, make_input, toposort
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_max, reduce_sum
from pgmcli.rewrite.simplify.strength_reduction import reduce_strength

ROWS = Axis("rows", 600)
A = make_input("a")
M = A * make_data(np.random.default_rng(0).uniform(1, 9, ROWS.size), [ROWS])
CLAMPED, MAX_M = ops.maximum(M, 0.001), reduce_max(M, [ROWS])
INPUT_VALUES = {A: np.random.default_rng(1).uniform(1, 2, 50)}


@pytest.mark.parametrize(
    "step_expr", [M / CLAMPED < 1, M / MAX_M >= 1, ops.floor(M / CLAMPED), M / MAX_M - 1 >= 0]
)
def test_strength_reduction_preserves_discontinuous_results_exactly(step_expr):
    roots = [reduce_sum(step_expr, [ROWS]), reduce_sum(3 / CLAMPED + (M + 1) / CLAMPED + M / MAX_M, [ROWS])]
    expected, actual = (
        evaluate(exprs, INPUT_VALUES) for exprs in (roots, reduce_strength(roots, RangeAnalysis()))
    )
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-13)


def test_repeated_divisor_is_inverted_once():
    optimised_roots = reduce_strength([3 / CLAMPED + (M + 1) / CLAMPED], RangeAnalysis())
    assert sum(node.op is ops.divide for node in toposort(optimised_roots)) == 1


def test_possibly_subnormal_divisor_is_not_inverted():
    x, y = ops.exp(-M), ops.exp(-M - 1)
    roots = [x / (x + y) + y / (x + y)]
    (actual,) = evaluate(reduce_strength(roots, RangeAnalysis()), {A: np.array([80.0])})
    np.testing.assert_allclose(actual, 1)
