import numpy as np
import pytest
from infer.toy_targets import (
    ToyTarget,
    assert_mean_close,
    assert_quantiles_match,
    build_banana_target,
    build_bimodal_target,
    build_funnel_target,
    build_gaussian_target,
    normal_log_pdf,
    sample_target,
)
from scipy import stats

from pgmcli.diagnostics import mcmc
from pgmcli.errors import InputError
from pgmcli.infer.mcmc import driver
from pgmcli.infer.mcmc.ensemble import sampler as ensemble
from pgmcli.optimise.multistart.modes import ZeroDensityError
from pgmcli.target.protocols import PrimaryParameter


def run_emcee(target, jobs=1, **settings):
    return sample_target(target, "emcee", jobs, **settings)


@pytest.mark.parametrize("dimension", [1, 5, 30])
def test_correlated_gaussian_draws_match_distribution(dimension):
    rng = np.random.default_rng(dimension)
    mean, scale_factor = rng.normal(size=dimension), rng.normal(size=(dimension, dimension))
    result = run_emcee(build_gaussian_target(mean, scale_factor))
    assert result.failures == ()
    whitened_draws = (result.points - mean) @ np.linalg.inv(scale_factor).T
    assert_quantiles_match(whitened_draws[..., 0], stats.norm())
    assert_quantiles_match((whitened_draws**2).sum(axis=2), stats.chi2(dimension))


def test_converged_chains_meet_r_hat_and_ess_thresholds():
    result = run_emcee(build_banana_target(), ess=1500)
    diagnostics = mcmc.compute_diagnostics(np.moveaxis(result.primary_draws, 2, 0))
    assert result.failures == ()
    assert len(result.points) == 4
    assert (
        (diagnostics.r_hat <= 1.01).all()
        and (diagnostics.ess_bulk >= 1500).all()
        and (diagnostics.ess_tail >= 600).all()
    )
    a, b = np.moveaxis(result.points, 2, 0)
    assert_quantiles_match(a, stats.norm())
    assert_quantiles_match(b - a**2, stats.norm(0, 0.1))


def test_modes_are_sampled_in_proportion_to_mass():
    result = run_emcee(build_bimodal_target())
    assert result.failures == ()
    assert_mean_close(result.points[..., 0] < 0, 0.7)


@pytest.mark.parametrize(
    ("target", "distribution"),
    [
        (ToyTarget(lambda x: -np.log(1 + (x - 3) ** 2), [0], [1], flat=True), stats.cauchy(3)),
        (ToyTarget(lambda x: np.where(x.real > 3, -12 * x, -np.inf), [2], [3]), stats.expon(3, 1 / 12)),
        (
            ToyTarget(lambda x: np.where(abs(x.real - 500) < 99, 0, -np.inf), [0], [1], flat=True),
            stats.uniform(401, 198),
        ),
        (ToyTarget(lambda x: -np.sqrt(x * x), [1], [3]), stats.laplace()),
    ],
    ids=["heavy tails", "wall", "plateau", "kink"],
)
def test_heavy_tailed_and_nonsmooth_targets_match_distribution(target, distribution):
    result = run_emcee(target)
    assert result.failures == ()
    assert_quantiles_match(result.points[..., 0], distribution)


def test_floored_integer_coordinate_has_correct_mean():
    target = ToyTarget(
        lambda k, x: normal_log_pdf(np.floor(k.real), 40, 3) + normal_log_pdf(x, np.floor(k.real), 5),
        [0, 0],
        [9, 9],
    )
    result = run_emcee(target)
    assert result.failures == ()
    assert_mean_close(np.floor(result.points[..., 0]), 40)


def test_gaussian_needs_under_two_evaluations_per_effective_draw():
    target = build_gaussian_target(np.ones(4), np.eye(4))
    target.cost, subsampled_target = 2e5, build_gaussian_target(np.ones(4), 1.3 * np.eye(4))
    target.get_subsampled_density = lambda: subsampled_target
    result = run_emcee(target, ess=4000)
    assert result.failures == ()
    assert target.evaluation_count < 2 * 4000


def test_draws_depend_on_seed_but_not_job_count():
    def sample_points(jobs, seed):
        target = ToyTarget(
            lambda *x: sum(3 * coordinate - np.exp(coordinate) for coordinate in x), [0] * 8, [2] * 8
        )
        target.cost = 5000  # exceeds the cost threshold for multithreading
        return run_emcee(target, jobs, seed=seed, ess=300).points

    assert np.array_equal(sample_points(1, 5), sample_points(3, 5))
    assert not np.array_equal(sample_points(1, 5)[:, :8], sample_points(1, 6)[:, :8])


def test_run_exceeding_storage_limit_is_thinned(monkeypatch):
    monkeypatch.setattr(driver, "MAX_STORED_VALUES", 0)
    monkeypatch.setattr(ensemble, "MIN_AUTOCORRELATION_TIMES", 1000)
    result = run_emcee(build_gaussian_target(np.zeros(2), np.eye(2)))
    assert result.failures == ()
    assert result.points.shape[1] <= 205 * result.walker_count
    assert_quantiles_match(result.points[..., 0], stats.norm())


def test_timeout_returns_draws_and_failure():
    result = run_emcee(build_funnel_target(5), max_time=1e-9)
    assert np.isfinite(result.points).all() and result.points.shape[1] >= 4
    assert result.failures[-1].code == "sampling_timeout"


def test_non_finite_primary_parameter_fails_run():
    target = build_gaussian_target(np.zeros(1), np.eye(1))
    target.draw_primary_values = lambda points, rng: np.log(points)
    (failure,) = run_emcee(target).failures
    assert (failure.code, failure.parameters) == ("non_finite_draws", ("x0",))


def test_dimension_above_limit_is_rejected():
    with pytest.raises(InputError, match="1,001 dimensions"):
        run_emcee(ToyTarget(None, [0] * 1001, [1] * 1001))


def test_zero_density_at_all_initial_points_raises_error():
    with pytest.raises(ZeroDensityError) as exc_info:
        run_emcee(ToyTarget(lambda x, y: -np.inf, [0, 0], [1, 1]))
    assert exc_info.value.points.shape[1] == 2


def test_direct_sampling_reaches_target_ess():
    target = ToyTarget(lambda: 0, [], [])
    target.primary_parameters = [
        PrimaryParameter("z"),
        PrimaryParameter("coin", is_discrete=True),
        PrimaryParameter("constant"),
    ]
    target.draw_primary_values = lambda points, rng: np.column_stack(
        [rng.normal(size=len(points)), rng.random(len(points)) < 0.01, np.ones(len(points))]
    )
    result = sample_target(target, "auto", ess=3000)
    assert result.failures == ()
    assert result.points.shape == (*result.primary_draws.shape[:2], 0)
    assert mcmc.compute_diagnostics(result.primary_draws[None, ..., 0]).ess_bulk[0] >= 3000
