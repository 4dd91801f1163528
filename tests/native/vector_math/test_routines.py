import math
import platform
import runpy
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
from native.lanes import compile_array_function

from pgmcli.native import jit
from pgmcli.native.vector_math import coefficients, routines

INF, NAN, MAX_FLOAT, MIN_SUBNORMAL = math.inf, math.nan, sys.float_info.max, math.ulp(0.0)


def compute_exact_erfcx(x):
    if abs(x) > 1e9:
        return 1 / (x * mpmath.sqrt(mpmath.pi)) if x > 0 else INF
    return mpmath.exp(x * x) * mpmath.erfc(x)


def compute_exact_digamma(x):
    if x > 0:
        return mpmath.digamma(x)
    return NAN if mpmath.isint(x) else mpmath.digamma(1 - x) - mpmath.pi * mpmath.cospi(x) / mpmath.sinpi(x)


REFERENCE_FUNCTIONS = {
    "exp": mpmath.exp,
    "exp_nonpositive": mpmath.exp,
    "expm1": mpmath.expm1,
    "log": lambda x: mpmath.log(x) if x > 0 else NAN,
    "log1p": lambda x: mpmath.log1p(x) if x >= -1 else NAN,
    "sin": mpmath.sin,
    "cos": mpmath.cos,
    "lgamma": lambda x: INF if x < 0 and mpmath.isint(x) else mpmath.loggamma(x).real,
    "digamma": compute_exact_digamma,
    "erfcx": compute_exact_erfcx,
}
SPECIAL_VALUE_RESULTS = {  # results for x = 0, -0, inf and -inf
    "exp": [1, 1, INF, 0],
    "exp_nonpositive": [1, 1, None, 0],
    "expm1": [0.0, -0.0, INF, -1],
    "log": [-INF, -INF, INF, NAN],
    "log1p": [0.0, -0.0, INF, NAN],
    "sin": [0.0, -0.0, NAN, NAN],
    "cos": [1, 1, NAN, NAN],
    "lgamma": [INF, INF, INF, INF],
    "digamma": [-INF, INF, INF, NAN],
    "erfcx": [1, 1, 0, INF],
}
parametrize_routine = pytest.mark.parametrize("name", routines.ROUTINES)


def compile_routine(name, width=4, suffix="", comment=""):
    return compile_array_function(
        routines.define_routines([name], width) + comment, f"pgm.{name}{suffix}", width
    )


def generate_inputs(name):
    rng = np.random.default_rng(0)
    edge_values = [
        MIN_SUBNORMAL,
        1e-310,
        sys.float_info.min,
        1e-300,
        2.0**-54,
        0.5,
        1,
        2,
        3,
        26.6,
        26.7,
        37.5,
        708.3,
    ]
    edge_values += [709.78, 709.79, 745.1, 745.2, 2.0**20, 2.0**53, 2.0**1000, 1e300, 2e305, MAX_FLOAT]
    magnitudes = np.concatenate(
        [
            edge_values,
            np.nextafter(edge_values[1:], 0),
            *(rng.uniform(0, upper_bound, 100) for upper_bound in (1, 4, 30, 750)),
            10 ** rng.uniform(-20, 8, 100),
            10 ** rng.uniform(-323, 308, 50),
            1 + np.outer([-1, 1], 10 ** rng.uniform(-16, 0, 20)).ravel(),
            np.pi / 2 * np.array([1, 2, 3, 4, 29, 58, 204551, 409102]),  # near multiples of pi/2
        ]
    )
    return -magnitudes if name == "exp_nonpositive" else np.concatenate([magnitudes, -magnitudes])


def compute_tolerance(name, x, expected):
    if name == "erfcx":
        return 4e-15 * expected + 2 * MIN_SUBNORMAL
    if name in ("lgamma", "digamma"):
        return 1e-14 * max(abs(expected), 1)
    return 1e-307 if name == "exp_nonpositive" and x < -708 else 2 * math.ulp(expected)


def assert_accurate(name, function):
    xs = generate_inputs(name)
    with mpmath.workdps(40):
        for x, actual in zip(xs.tolist(), function(xs).tolist(), strict=True):
            exact_value = REFERENCE_FUNCTIONS[name](mpmath.mpf(x))
            if math.isfinite(expected := float(exact_value)):
                assert abs(actual - mpmath.mpf(exact_value)) <= compute_tolerance(name, x, expected), x
            else:
                assert repr(actual) == repr(expected), x


def assert_bitwise_equal(a, b):
    a, b = (np.where(np.isnan(values), NAN, values).view(np.uint64) for values in (a, b))
    np.testing.assert_array_equal(a, b)


@parametrize_routine
def test_routine_matches_mpmath(name):
    assert_accurate(name, compile_routine(name))


@parametrize_routine
@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors all have it")
def test_routine_matches_mpmath_without_fused_multiply_add(name, monkeypatch):
    monkeypatch.setattr(jit, "_detect_host_cpu", lambda: ("x86-64", ""))
    assert_accurate(name, compile_routine(name, 2, comment="; not from the cache"))


@parametrize_routine
def test_zeros_infinities_and_nan_return_expected_values(name):
    for x, expected in zip(
        [0.0, -0.0, INF, -INF, NAN, -NAN], [*SPECIAL_VALUE_RESULTS[name], NAN, NAN], strict=True
    ):
        if expected is not None:
            np.testing.assert_equal(compile_routine(name)([x])[0], float(expected))


def test_lgamma_is_exactly_zero_at_one_and_two():
    assert compile_routine("lgamma")([1, 2]).tolist() == [0, 0]


@parametrize_routine
@pytest.mark.parametrize(("width", "suffix"), [(2, ""), (4, ""), (4, ".cold"), (8, ".cold"), (16, "")])
def test_vector_lanes_match_scalar_routine_bitwise(name, width, suffix):
    xs = np.random.default_rng(1).permutation([*generate_inputs(name), *[0.0, -0.0, -INF, NAN] * 10])
    assert_bitwise_equal(compile_routine(name, width, suffix)(xs), compile_routine(name, 1)(xs))


@parametrize_routine
def test_unoptimised_module_matches_optimised_bitwise(name):
    xs = generate_inputs(name)
    assert_bitwise_equal(
        compile_routine(name, comment="\n" * jit.MAX_OPTIMISED_LINES)(xs), compile_routine(name)(xs)
    )


def test_duplicate_routine_names_compile_in_one_module():
    llvm_ir = routines.define_routines([*routines.ROUTINES] * 2, 4)
    assert compile_array_function(llvm_ir, "pgm.log", 4)([math.e]) == pytest.approx([1])


def test_coefficients_match_fitting_script():
    with mpmath.workdps(15):  # restores the mpmath precision, which the script changes
        tables = runpy.run_path(Path(__file__).parents[3] / "tools" / "fit_coefficients.py")[
            "COEFFICIENT_TABLES"
        ]
        for name, (_, expected) in tables.items():
            assert tuple(map(float, expected)) == getattr(coefficients, name)
