import numpy as np
import pytest
from distribution_cases import CASES

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import make_input
from pgmcli.native.kernel import Kernel
from pgmcli.target.evaluator import pack_values, unpack_values


@pytest.mark.parametrize("family", dict.fromkeys(case.family for case in CASES), ids=lambda f: f.__name__)
def test_density_tails_and_gradients_match_numpy(family):
    x, *arguments = inputs = [make_input(name) for name in ("x", *family.parameters)]
    dist = family(*arguments)
    outputs = [dist.checked_log_density(x), dist.log_cdf(x), dist.log_sf(x)]
    outputs += build_gradient(outputs[0], inputs)
    cases = [case for case in CASES if case.family is family]
    points = np.array(
        [[index, *case.args] for case in cases for index in case.points + case.tail_points], float
    )
    expected_values = dict(zip(outputs, evaluate(outputs, unpack_values(points, inputs)), strict=True))
    kernel = Kernel(inputs, [(output, ()) for output in outputs])
    np.testing.assert_allclose(
        kernel(points), pack_values(outputs, expected_values, len(points)), rtol=1e-7, atol=1e-8
    )

    nonfinite_points = np.repeat(points[:1], 3 * len(inputs), axis=0)
    for index in range(len(inputs)):
        nonfinite_points[3 * index : 3 * index + 3, index] = [np.nan, np.inf, -np.inf]
    (expected,) = evaluate(outputs[:1], unpack_values(nonfinite_points, inputs))
    np.testing.assert_allclose(np.fmax(kernel(nonfinite_points)[:, 0], -np.inf), np.fmax(expected, -np.inf))
