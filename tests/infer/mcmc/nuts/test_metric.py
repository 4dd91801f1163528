import numpy as np
import pytest

from pgmcli.infer.mcmc.nuts import metric


def compute_covariance(nuts_metric):
    matrix = np.empty((len(nuts_metric.scales),) * 2)
    for basis_vector, row in zip(np.eye(len(matrix)), matrix, strict=True):
        metric.apply_covariance(nuts_metric, basis_vector, row)
    return matrix


def compute_condition_number(nuts_metric, precision):
    cholesky_factor = np.linalg.cholesky(precision)
    return np.linalg.cond(cholesky_factor.T @ compute_covariance(nuts_metric) @ cholesky_factor)


def estimate_metric(precision, draw_count, initial_metric=None, use_curvature=True):
    rng, dimension = np.random.default_rng(draw_count), len(precision)
    points = rng.normal(size=(draw_count, dimension)) @ np.linalg.inv(np.linalg.cholesky(precision))
    gradient = (lambda x: -x @ precision) if use_curvature else None
    return metric.fit_metric(
        initial_metric or metric.build_diagonal_metric(np.ones(dimension)),
        points,
        -points @ precision,
        False,
        gradient,
    )


def test_momentum_covariance_is_inverse_of_metric_covariance():
    dense_metric = metric.build_factored_metric(np.random.default_rng(0).normal(size=(5, 5)))
    momenta = np.eye(5)
    for momentum in momenta:
        metric.draw_momentum(dense_metric, momentum)
    assert momenta.T @ momenta @ compute_covariance(dense_metric) == pytest.approx(np.eye(5), abs=1e-9)


def test_diagonal_scales_are_exact_from_three_draws():
    sds = np.logspace(-12, 12, 20)
    assert estimate_metric(np.diag(sds**-2), 3).scales == pytest.approx(sds)


def test_sufficient_draws_recover_dense_covariance():
    scale_factor = np.random.default_rng(1).normal(size=(8, 8)) * np.logspace(-2, 2, 8)
    precision = np.linalg.inv(scale_factor @ scale_factor.T)
    assert compute_condition_number(estimate_metric(precision, 30), precision) <= metric.MIN_VARIANCE_RATIO**2


def test_curvature_improves_conditioning_with_small_sample():
    design = np.column_stack([np.ones(150), np.eye(150)])  # an intercept and 150 group effects
    precision = 400 * design.T @ design + np.eye(151)
    fitted_metric = estimate_metric(precision, 40, estimate_metric(precision, 20))
    assert (
        compute_condition_number(fitted_metric, precision)
        < 4
        < compute_condition_number(estimate_metric(precision, 40, use_curvature=False), precision)
    )


def test_metric_rank_is_truncated_according_to_gradient_cost():
    low_rank_metric = metric.Metric(
        np.ones(100), np.eye(100)[:50].ravel(), np.append(400, np.linspace(3, 2.5, 49))
    )
    assert len(low_rank_metric.truncate_rank(500).variances) == 1
    assert len(low_rank_metric.truncate_rank(1e6).variances) == 50


def test_support_boundaries_limit_metric_variances():
    points = np.random.default_rng(2).uniform(size=(50, 3))
    fitted_metric = metric.fit_metric(
        metric.build_diagonal_metric(np.ones(3)), points, -1e-9 * points, True, None
    )
    assert np.linalg.eigvalsh(compute_covariance(fitted_metric)).max() < 2 / 12
