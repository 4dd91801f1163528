import numpy as np
import pytest
from graphs import GRAPHS, INPUTS, generate_inputs

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import broadcast_axes
from pgmcli.expr.ops.indexing import reduce_sum


def check_gradient(expr):
    """Assert that the gradient of the sum of `expr` matches central finite differences."""
    objective, values, step = reduce_sum(expr, expr.axes), generate_inputs(3), 1e-6
    gradients = build_gradient(objective, INPUTS)
    for variable, derivative, actual in zip(INPUTS, gradients, evaluate(gradients, values), strict=True):
        direction = np.random.default_rng(1).normal(size=values[variable].shape)
        f_plus, f_minus = (
            evaluate([objective], values | {variable: values[variable] + h * direction})[0]
            for h in (step, -step)
        )
        directional_derivative = (
            (broadcast_axes(actual, derivative.axes, variable.axes) * direction).reshape(3, -1).sum(axis=1)
        )
        np.testing.assert_allclose(
            directional_derivative, np.broadcast_to((f_plus - f_minus) / (2 * step), 3), rtol=1e-6, atol=1e-5
        )


@pytest.mark.parametrize("name", GRAPHS)
def test_gradient_matches_finite_differences(name):
    check_gradient(GRAPHS[name])


@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "sum of logs"])
def test_second_derivatives_match_finite_differences(name):
    gradients = build_gradient(GRAPHS[name], INPUTS)
    check_gradient(sum(reduce_sum(derivative**2, derivative.axes) for derivative in gradients))
