"""Test NUTS end to end, and the automatic selection between NUTS and emcee."""

from pkgutil import resolve_name

import numpy as np
import pytest
from infer.toy_targets import (
    AnalyticGradientTarget,
    ToyTarget,
    assert_quantiles_match,
    build_bimodal_target,
    build_log_gamma_target,
    build_quadratic_target,
    normal_log_pdf,
    sample_target,
    select_method,
)
from scipy import stats

from pgmcli.infer import methods
from pgmcli.infer.mcmc.nuts import sampler as nuts
from pgmcli.optimise.multistart.modes import ZeroDensityError
from pgmcli.spec import keys


def run_sampler(target, method="nuts", jobs=1, **settings):
    return sample_target(target, method, jobs, **{"max_time": 30} | settings)


def build_ridge_target(dimension, prior_precision=1.0, **options):
    design = np.column_stack([np.ones(dimension - 1), np.eye(dimension - 1)])
    precision = 400 * design.T @ design + prior_precision * np.eye(dimension)
    return build_quadratic_target(precision, **options), precision


def build_funnel_target(dimension):
    def compute_value_and_gradient(x):
        v, scaled_x = x[:, 0], x[:, 1:] * np.exp(-x[:, :1])
        sum_of_squares = (scaled_x * x[:, 1:]).sum(axis=1)
        v_gradient = -v / 9 + (sum_of_squares - dimension) / 2
        return -(v**2) / 18 - (sum_of_squares + dimension * v) / 2, np.column_stack([v_gradient, -scaled_x])

    return AnalyticGradientTarget(
        compute_value_and_gradient, dimension + 1, bounded_mask=[True] + [False] * dimension
    )


def test_high_dimensional_ridge_converges_within_gradient_budget():
    target, precision = build_ridge_target(120)
    result = run_sampler(target, "auto")
    assert (result.method, result.failures) == ("nuts", ())
    assert_quantiles_match(result.points[..., 0], stats.norm(0, np.linalg.inv(precision)[0, 0] ** 0.5))
    assert_quantiles_match((result.points @ precision * result.points).sum(axis=2), stats.chi2(120))
    assert target.evaluation_count < 50 * 1000


def test_draws_depend_on_seed_but_not_job_count():
    serial_draws, parallel_draws, reseeded_draws = (
        run_sampler(build_log_gamma_target(45), jobs=jobs, seed=seed, ess=100).points
        for jobs, seed in [(1, 5), (2, 5), (1, 6)]
    )
    assert np.array_equal(serial_draws, parallel_draws)
    assert not np.array_equal(serial_draws[:, :8], reseeded_draws[:, :8])


def test_result_refers_to_recentred_target():
    initial_target, recentred_target = (
        build_quadratic_target(np.eye(3)),
        build_quadratic_target(np.eye(3) / 100),
    )
    initial_target.recentre = lambda points: (recentred_target, 10 * points)
    result = run_sampler(initial_target)
    assert result.target is recentred_target and result.failures == ()
    assert_quantiles_match(result.points[..., 0], stats.norm(0, 10))


def test_persistent_divergences_are_reported_as_failure(monkeypatch):
    monkeypatch.setattr(nuts, "TARGET_ACCEPTANCES", (0.6, 0.7))
    failure = run_sampler(build_funnel_target(2), ess=400).failures[0]
    assert (failure.code, failure.parameters) == ("divergences", ("x0",))


def test_multimodality_is_reported_as_failure():
    assert run_sampler(build_bimodal_target()).failures[0].code == "separated_chains"


@pytest.mark.parametrize("dimension", [3, 45])
def test_ridge_with_flat_priors_is_reported_as_improper(dimension):
    (failure,) = run_sampler(build_ridge_target(dimension, prior_precision=0, flat=True)[0]).failures
    assert failure.code == "improper"


def test_timeout_returns_draws_and_failure():
    result = run_sampler(build_funnel_target(50), max_time=1e-9)
    assert np.isfinite(result.points).all() and result.points.shape[1] >= 4
    assert result.failures[-1].code == "sampling_timeout"


def test_zero_density_at_all_initial_points_raises_error():
    with pytest.raises(ZeroDensityError):
        run_sampler(AnalyticGradientTarget(lambda x: (np.full(len(x), -np.inf), x), 50))


def test_auto_selects_emcee_for_gaussian_and_bimodal_targets():
    for target in (build_quadratic_target(np.eye(8)), build_bimodal_target()):
        result = run_sampler(target, "auto")
        assert (result.method, result.failures) == ("emcee", ())


def test_auto_falls_back_to_nuts_when_proposal_fit_fails():
    target = AnalyticGradientTarget(lambda x: ((0.7 * x - np.exp(x)).sum(axis=1), 0.7 - np.exp(x)), 28)
    assert select_method(target, "auto")[1].startswith("emcee")
    result = run_sampler(target, "auto", ess=400)
    assert (result.method, result.failures) == ("nuts", ())
    assert_quantiles_match(np.exp(result.points[..., 0]), stats.gamma(0.7))


def test_auto_selects_emcee_for_high_dimensional_integer_target():
    integer_target = ToyTarget(
        lambda k, *x: normal_log_pdf(np.floor(k.real), 4, 3) + sum(-(y**2) for y in x), [0] * 50, [1] * 50
    )
    assert select_method(integer_target, "auto")[1].startswith("emcee")
    assert select_method(build_log_gamma_target(50), "auto")[1].startswith("NUTS")
    assert select_method(ToyTarget(lambda: 0, [], []), "nuts")[1].startswith("Independent")


def test_every_method_of_the_spec_has_an_importable_sampler():
    assert {method.name for method in methods.METHODS} == {*keys.METHODS, "direct"}
    assert all(callable(resolve_name(method.sampler)) for method in methods.METHODS)
