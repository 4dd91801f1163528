import math

import numpy as np
import pytest
from graphs import GRAPHS, INPUTS, generate_inputs

import pgmcli.expr.ops.special
import pgmcli.expr.ops.transcendental  # noqa: F401
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import OPERATIONS, Axis, make_data, make_input
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.native.kernel import Kernel
from pgmcli.target.evaluator import pack_values


def evaluate_backends(inputs, outputs, values, **options):
    """Return `outputs` evaluated at `values` by the native kernel and by NumPy, in that order."""
    point_count = len(values[inputs[0]])
    kernel = Kernel(inputs, [(output, output.axes) for output in outputs], **options)
    expected = dict(zip(outputs, evaluate(outputs, values), strict=True))
    return kernel(pack_values(inputs, values, point_count)), pack_values(outputs, expected, point_count)


@pytest.mark.parametrize("name", GRAPHS)
def test_value_and_gradient_match_numpy(name):
    expr = GRAPHS[name]
    actual, expected = evaluate_backends(INPUTS, [expr, *build_gradient(expr, INPUTS)], generate_inputs(7))
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize("point_count", [0, 1, 3, 9])
def test_partial_vector_batches_match_numpy(width, point_count):
    actual, expected = evaluate_backends(
        INPUTS, [GRAPHS["look-up by a variable"]], generate_inputs(point_count), width=width
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-14)


def test_results_are_identical_across_thread_counts():
    row_axis, scale = Axis("rows", 50_000), make_input("scale")
    expr = reduce_sum(
        ops.softplus(scale * make_data(np.random.default_rng(0).normal(size=row_axis.size), [row_axis])),
        [row_axis],
    )
    points = np.linspace(-1, 1, 37)[:, None]
    serial_result, parallel_result = (Kernel([scale], [(expr, ())], jobs)(points) for jobs in (1, 3))
    np.testing.assert_array_equal(serial_result, parallel_result)


def test_compiled_code_is_reused_across_data_sizes():
    def build_kernel(size):
        row_axis, scale = Axis("rows", size), make_input("scale")
        return Kernel(
            [scale], [(reduce_sum(ops.exp(scale * make_data(np.arange(size), [row_axis])), [row_axis]), ())]
        )

    assert build_kernel(100).address == build_kernel(3000).address


EDGE_VALUES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.3,
    -0.7,
    2.5,
    17.0,
    -40.0,
    800.0,
    -800.0,
    5e-324,
    1e300,
    math.inf,
    -math.inf,
    math.nan,
]
UNARY_OPS = """negative abs square sqrt floor sign exp log log1p sigmoid softplus expm1 log10
    sin cos tan asin acos atan sinh cosh tanh erf lgamma normal_cdf"""
BINARY_OPS = """add subtract multiply divide power minimum maximum mul_no_nan
    less less_equal equal not_equal and or logaddexp atan2 hypot"""


@pytest.mark.parametrize("name", [*UNARY_OPS.split(), *BINARY_OPS.split()])
def test_operations_match_numpy_on_edge_values(name):
    inputs = [make_input("a"), make_input("b")][: 1 + (name in BINARY_OPS.split())]
    grids = np.meshgrid(*[EDGE_VALUES] * len(inputs))
    values = {operand: grid.ravel() for operand, grid in zip(inputs, grids, strict=True)}
    actual, expected = evaluate_backends(inputs, [OPERATIONS[name](*inputs)], values)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-300)
