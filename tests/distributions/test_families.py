import math
import subprocess
import sys

import numpy as np
import pytest
from distribution_cases import CASES, evaluate_on_arrays
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from pgmcli.distributions import FAMILIES, DrawContext
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Axis, make_data, make_input, to_expr
from pgmcli.expr.ops.special import normal_cdf

parametrize_case = pytest.mark.parametrize("case", CASES, ids=str)
INF = math.inf


def make_dist(name, *args, form_index=0):
    return FAMILIES[name][form_index](*args)


def get_bounds(dist):
    return [float(evaluate_fixed(bound)) for bound in dist.get_bounds()]


def integrate_log_tails(case, x):
    dist = case.distribution
    lower, upper = get_bounds(dist)
    if dist.is_discrete:
        values = np.arange(lower, min(upper, 20000) + 1)
        log_pmf = evaluate_on_arrays(dist.log_density, values)
        return [
            np.logaddexp.reduce(log_pmf[tail_mask], initial=-INF) for tail_mask in (values <= x, values > x)
        ]
    breakpoints = np.unique([lower, upper, *case.points, *case.tail_points, *case.breakpoints])
    quadrature = integrate.tanhsinh(
        lambda t: np.maximum(evaluate_on_arrays(dist.log_density, t), -1e300),
        breakpoints[:-1],
        breakpoints[1:],
        log=True,
        minlevel=5,
    )
    return [
        special.logsumexp(quadrature.integral[tail_mask].real)
        for tail_mask in (breakpoints[1:] <= x, breakpoints[1:] > x)
    ]


def test_cases_cover_all_proper_families():
    proper_families = {form for name, forms in FAMILIES.items() if name != "flat" for form in forms}
    assert {case.family for case in CASES} == proper_families


@parametrize_case
def test_log_density_matches_reference(case):
    points = np.array(case.points + case.tail_points, dtype=float)
    assert_allclose(
        evaluate_on_arrays(case.distribution.checked_log_density, points),
        case.reference_log_density(points),
        rtol=1e-10,
        atol=1e-10,
    )


@parametrize_case
def test_log_cdf_and_log_sf_match_integrated_density(case):
    for x in case.points + case.tail_points:
        expected = integrate_log_tails(case, x)
        assert np.logaddexp(*expected) == pytest.approx(0, abs=1e-9)
        assert_allclose(
            [
                evaluate_on_arrays(case.distribution.log_cdf, x),
                evaluate_on_arrays(case.distribution.log_sf, x),
            ],
            expected,
            rtol=1e-10,
            atol=1e-9,
        )


@parametrize_case
def test_probability_is_zero_outside_support(case):
    dist = case.distribution
    lower, upper = get_bounds(dist)
    exterior_points = [-INF, lower - 0.5, upper + 0.5, INF]
    assert_allclose(evaluate_on_arrays(dist.log_cdf, exterior_points), [-INF, -INF, 0, 0])
    assert_allclose(evaluate_on_arrays(dist.log_sf, exterior_points), [0, 0, -INF, -INF])
    if not dist.is_circular:
        assert np.all(evaluate_on_arrays(dist.log_density, exterior_points[1:3]) == -INF) or (
            lower,
            upper,
        ) == (-INF, INF)
    if dist.is_discrete:
        assert evaluate_on_arrays(dist.log_density, lower + 0.5) == -INF
        assert evaluate_on_arrays(dist.log_cdf, lower + 0.5) == evaluate_on_arrays(dist.log_cdf, lower)


@parametrize_case
def test_draws_match_cdf_and_bracket_centre(case, check_draws):
    draws = check_draws(case.distribution)
    lower, upper = np.quantile(draws, [0.15, 0.85])
    assert lower <= evaluate_fixed(case.distribution.get_centre()) <= upper


@parametrize_case
@pytest.mark.parametrize("method", ["log_density", "log_cdf", "log_sf"])
def test_first_and_second_derivatives_match_finite_differences(case, method):
    inputs = [make_input(name) for name in ("x", *case.family.parameters)]
    result = getattr(case.family(*inputs[1:]), method)(inputs[0])
    points = np.array(case.points, dtype=float)
    values = dict(zip(inputs, np.broadcast_arrays(points, *map(float, case.args)), strict=True))
    smooth_inputs = [inputs[1 + arg_index] for arg_index in case.differentiable_indices] + inputs[:1] * (
        not case.distribution.is_discrete
    )
    gradients = build_gradient(result, smooth_inputs)
    finite_mask = np.broadcast_to(np.isfinite(evaluate([result], values)[0]), points.shape)
    for expr, step, tolerance in (
        (result, 1e-6, 2e-6),
        *((derivative, 1e-5, 1e-3) for derivative in gradients[:1]),
    ):
        for input_variable, actual in zip(
            smooth_inputs, evaluate(build_gradient(expr, smooth_inputs), values), strict=True
        ):
            magnitude = np.where(values[input_variable], np.abs(values[input_variable]), 1)
            f_plus, f_minus = (
                evaluate([expr], values | {input_variable: values[input_variable] + k * step * magnitude})[0]
                for k in (1, -1)
            )
            with np.errstate(invalid="ignore"):
                expected = np.broadcast_to((f_plus - f_minus) / (2 * step), points.shape)
            assert_allclose(
                (actual * magnitude)[finite_mask], expected[finite_mask], rtol=tolerance, atol=tolerance
            )


@pytest.mark.parametrize(
    ("dist", "points", "expected"),
    [
        (make_dist("binomial", 5, 0), [0, 1, 5], [1, 0, 0]),
        (make_dist("binomial", 5, 1), [0, 4, 5], [0, 0, 1]),
        (make_dist("binomial", 0, 0.5), [0, 1], [1, 0]),
        (make_dist("binomial", 5, -INF, form_index=1), [0, 1], [1, 0]),
        (make_dist("bernoulli", 0), [0, 1], [1, 0]),
        (make_dist("bernoulli", 1), [0, 1], [0, 1]),
        (make_dist("bernoulli", INF, form_index=1), [0, 1], [0, 1]),
        (make_dist("poisson", 0), [0, 1], [1, 0]),
        (make_dist("poisson", -INF, form_index=1), [0, 1], [1, 0]),
        (make_dist("negbinomial", 0, 2), [0, 1], [1, 0]),
        (make_dist("discrete_uniform", 3, 3), [2, 3, 4], [0, 1, 0]),
        (make_dist("beta", 1, 3), [0, 1], [3, 0]),
        (make_dist("beta", 2, 1), [0, 1], [0, 2]),
        (make_dist("gamma", 1, 2), [0], [2]),
        (make_dist("gamma", 0.5, 2), [0], [0]),
        (make_dist("chi2", 2), [0], [0.5]),
        (make_dist("weibull", 1, 4), [0], [0.25]),
        (make_dist("lognormal", 0, 1), [0], [0]),
        (make_dist("powerlaw", 0, 0, 4), [0, 4], [0.25, 0.25]),
    ],
)
def test_boundary_arguments_yield_expected_probabilities(dist, points, expected):
    assert_allclose(np.exp(evaluate_on_arrays(dist.checked_log_density, points)), expected)
    dynamic_log_density = evaluate_on_arrays(
        lambda x, *args: dist.family(*args).checked_log_density(x), points, *map(evaluate_fixed, dist.args)
    )
    assert_allclose(np.exp(dynamic_log_density), expected)
    if dist.is_discrete:
        assert_allclose(np.exp(evaluate_on_arrays(dist.log_cdf, points)), np.cumsum(expected))
        assert_allclose(np.exp(evaluate_on_arrays(dist.log_sf, points)), 1 - np.cumsum(expected))


@pytest.mark.parametrize("shape", [1e13, 1e30])
def test_large_shape_parameter_matches_limiting_distribution(shape):
    points = [0, 1, 7]
    for dist, limit_dist in [
        (make_dist("student_t", shape, 0.5, 1), make_dist("normal", 0.5, 1)),
        (make_dist("negbinomial", 3, shape), make_dist("poisson", 3)),
        (make_dist("betabinomial", 9, shape, 3 * shape), make_dist("binomial", 9, 0.25)),
    ]:
        for method in ("log_density", "log_cdf", "log_sf"):
            assert_allclose(
                evaluate_on_arrays(getattr(dist, method), points),
                evaluate_on_arrays(getattr(limit_dist, method), points),
                atol=1e-9,
            )


@pytest.mark.parametrize("axes", [(), (Axis("rows", 1),)])
def test_logit_and_probit_links_preserve_tail_precision(axes):
    zero_outcome = make_data(0, axes)
    assert (
        evaluate_fixed(make_dist("bernoulli", make_data(800), form_index=1).log_density(zero_outcome)) == -800
    )
    probit_log_density = make_dist("bernoulli", normal_cdf(make_data(20))).log_density(zero_outcome)
    assert_allclose(evaluate_fixed(probit_log_density), special.log_ndtr(-20))


def test_vonmises_accepts_unwrapped_angles():
    assert_allclose(
        evaluate_on_arrays(make_dist("vonmises", 1, 3).log_density, [-9, 20]),
        stats.vonmises(3, 1).logpdf([-9, 20]),
    )


@parametrize_case
def test_nan_argument_is_reported_and_yields_nan_draws(case):
    row_axis = Axis("rows", 2)
    for arg_index, name in enumerate(case.family.parameters):
        args = list(case.args)
        args[arg_index] = make_data([args[arg_index], math.nan], [row_axis])
        dist = case.family(*args)
        assert (
            next(
                requirement.argument
                for requirement in dist.get_requirements()
                if not evaluate_fixed(requirement.condition).all()
            )
            == name
        )
        assert evaluate_fixed(dist.checked_log_density(to_expr(case.points[0])), (row_axis,))[1] == -INF
        draws = dist.draw_samples(DrawContext((row_axis,), {}, 3, np.random.default_rng(0)))
        assert np.isnan(draws).tolist() == [[False, True]] * 3


def test_large_rate_poisson_draws_are_approximately_normal():
    draws = make_dist("poisson", 1e20).draw_samples(DrawContext((), {}, 1000, np.random.default_rng(0)))
    assert stats.kstest((draws - 1e20) / 1e10, "norm").pvalue > 1e-5


def test_common_families_do_not_import_scipy():
    script = """
import sys
from pgmcli.distributions import FAMILIES, Truncated
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import make_data, to_expr
for name in ("normal", "beta", "gamma", "lognormal", "poisson", "student_t"):
    family = FAMILIES[name][0]
    evaluate_fixed(family(*[2] * len(family.parameters)).checked_log_density(make_data(1)))
truncated = Truncated(FAMILIES["normal"][0](0, 1), to_expr(0), to_expr(3))
evaluate_fixed(truncated.checked_log_density(make_data(1)))
assert "scipy" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
