import math
from functools import partial

import mpmath as mp
import numpy as np
import pytest
from distribution_cases import evaluate_on_arrays
from numpy.testing import assert_allclose

from pgmcli.expr import incomplete
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.ops import special, transcendental
from pgmcli.expr.ops.elementwise import Expansion, Operation, Range

REAL_POINTS = [-30, -7.5, -0.51, -0.3, -1e-9, 0, 1e-9, 0.49, 0.9, 4, 25]
POSITIVE_POINTS = [1e-5, 0.3, 1, 2.5, 40, 1e5]
UNIT_POINTS = [-0.99, -0.2, 0, 0.7]
POINT_PAIRS = [(3, 4), (-1e-3, 2), (5, -5), (-7, -0.1)]


def log_ncdf(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def log_beta_lower(a, b, logit):
    return mp.log(mp.betainc(a, b, 0, 1 / (1 + mp.exp(-logit)), regularized=True))


SMOOTH_CASES = [
    *(
        (getattr(transcendental, name), getattr(mp, name), REAL_POINTS)
        for name in ("expm1", "sin", "cos", "tan")
    ),
    *(
        (getattr(transcendental, name), getattr(mp, name), REAL_POINTS)
        for name in ("atan", "sinh", "cosh", "tanh")
    ),
    (transcendental.log10, mp.log10, POSITIVE_POINTS),
    (transcendental.asin, mp.asin, UNIT_POINTS),
    (transcendental.acos, mp.acos, UNIT_POINTS),
    (transcendental.atan2, mp.atan2, POINT_PAIRS),
    (transcendental.hypot, mp.hypot, POINT_PAIRS),
    (special.erf, mp.erf, REAL_POINTS),
    (special.normal_cdf, mp.ncdf, REAL_POINTS),
    (special.log_normal_cdf, log_ncdf, REAL_POINTS),
    (special.log_normal_cdf, log_ncdf, [-1e6, -600, -400, -40]),
    (special.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x), [-3, 0, 0.4, 6]),
    (special.lgamma, lambda x: mp.log(abs(mp.gamma(x))), [*POSITIVE_POINTS, -2.3]),
    (special.digamma, mp.digamma, [*POSITIVE_POINTS, -2.3]),
    (special.log_scaled_i0, lambda x: mp.log(mp.besseli(0, x)) - x, [0, 0.3, 5, 800]),
]
OPERATION_CASES = [(op, points) for op, _, points in SMOOTH_CASES if isinstance(op, Operation)]
OPERATION_CASES.append((special.inverse_mills, REAL_POINTS))  # SMOOTH_CASES tests it as a derivative
INCOMPLETE_CASES = [
    (
        incomplete.log_gamma_lower,
        lambda a, x: mp.log(mp.gammainc(a, 0, x, regularized=True)),
        [(0.01, 0.5), (2.5, 1), (300, 310), (3, 1e-200), (2000.5, 700)],
    ),
    (
        incomplete.log_gamma_upper,
        lambda a, x: mp.log(mp.gammainc(a, x, mp.inf, regularized=True)),
        [(0.01, 0.5), (2.5, 1), (300.5, 310), (3.5, 900), (2000.5, 4500)],
    ),
    (
        incomplete.log_beta_lower,
        log_beta_lower,
        [(0.1, 0.4, -1), (2, 5.5, 0.5), (300, 200.5, 0.3), (3, 2.5, -400), (2000, 50.5, -1), (1e5, 0.5, 11)],
    ),
]


def format_case_id(value):
    return getattr(value, "name", None) or getattr(value, "__name__", "")


def build_derivative(function, arg_index, order, *inputs):
    result = function(*inputs)
    for _ in range(order):
        (result,) = build_gradient(result, [inputs[arg_index]])
    return result


def compute_exact_derivative(reference, arg_index, order, point):
    with mp.workdps(50):
        leading_args, (x, *trailing_args) = (
            [mp.mpf(value) for value in arg_slice] for arg_slice in np.split(point, [arg_index])
        )
        step = (abs(x) or 1) * mp.mpf("1e-12")
        return float(mp.diff(lambda t: reference(*leading_args, t, *trailing_args), x, order, h=step))


def check_derivatives(function, reference, points, tolerances):
    points = np.array(points, dtype=float).reshape(len(points), -1)
    for arg_index in range(points.shape[1]):
        for order, (rtol, atol) in enumerate(tolerances):
            actual = evaluate_on_arrays(partial(build_derivative, function, arg_index, order), *points.T)
            expected = [compute_exact_derivative(reference, arg_index, order, point) for point in points]
            assert_allclose(actual, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(("function", "reference", "points"), SMOOTH_CASES, ids=format_case_id)
def test_value_and_two_derivatives_match_mpmath(function, reference, points):
    check_derivatives(function, reference, points, [(1e-12, 0), (1e-11, 1e-15), (1e-9, 1e-14)])


@pytest.mark.parametrize(("function", "reference", "points"), INCOMPLETE_CASES, ids=format_case_id)
def test_incomplete_gamma_and_beta_match_mpmath(function, reference, points):
    check_derivatives(function, reference, points, [(1e-11, 1e-14), (1e-8, 1e-11)])


@pytest.mark.parametrize(
    ("op", "points"),
    [(op, points) for op, points in OPERATION_CASES if isinstance(op.native, Expansion)],
    ids=format_case_id,
)
def test_native_expansion_matches_operation(op, points):
    points = np.array(points, dtype=float).reshape(len(points), -1)
    extreme_points = [[x] * points.shape[1] for x in (-math.inf, -800, 0, 1e300, math.inf, math.nan)]
    columns = np.concatenate([points, extreme_points]).T
    assert_allclose(
        evaluate_on_arrays(op.native.formula, *columns), evaluate_on_arrays(op, *columns), rtol=1e-12
    )


@pytest.mark.parametrize(("op", "points"), OPERATION_CASES, ids=format_case_id)
def test_inferred_range_contains_values(op, points):
    columns = np.array(points, dtype=float).reshape(len(points), -1).T
    values, value_range = (
        evaluate_on_arrays(op, *columns),
        op.range(*(Range(x.min(), x.max()) for x in columns)),
    )
    if value_range is None:
        assert op in (special.lgamma, special.digamma)  # their test points span poles
    else:
        assert value_range.low <= values.min() and values.max() <= value_range.high


@pytest.mark.parametrize("op", [special.lgamma, special.erf, special.normal_cdf, special.log_normal_cdf])
def test_small_and_large_array_paths_match(op):
    points = np.array([*REAL_POINTS, 1e308, math.inf, math.nan])
    assert_allclose(
        evaluate_on_arrays(op, np.resize(points, special.MAX_SCALAR_CALLS + 1))[: len(points)],
        evaluate_on_arrays(op, points),
        rtol=1e-12,
    )


def test_log_rising_factorial_matches_mpmath():
    for a in (0.1, 9999, 10001, 1e18):
        for k in (0, 0.5, 7, 1e6):
            with mp.workdps(50):
                expected = float(mp.loggamma(mp.mpf(a) + k) - mp.loggamma(a))
            assert evaluate_on_arrays(special.log_rising, a, k) == pytest.approx(
                expected, rel=1e-13, abs=1e-10
            )
