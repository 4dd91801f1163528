"""Test the NUTS transition with a fixed step size and metric."""

import numpy as np
import pytest
from infer.toy_targets import (
    AnalyticGradientTarget,
    assert_quantiles_match,
    build_log_gamma_target,
    build_quadratic_target,
)
from scipy import stats

from pgmcli.infer.mcmc.nuts import chain_batch, metric
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.deadline import Deadline
from pgmcli.runtime.threads import open_thread_mapper
from pgmcli.target.draws import thin_sample_stats


def build_batch(target, step_size, mapper=map, max_depth=10):
    rng, dimension = np.random.default_rng(4), len(target.coordinate_names)
    perturbed_metric = metric.build_factored_metric(
        np.eye(dimension) + 0.6 / dimension**0.5 * rng.normal(size=(dimension, dimension))
    )
    batch = chain_batch.ChainBatch(
        target,
        [perturbed_metric] * chain_batch.NUTS_CHAIN_COUNT,
        Budget([1000], Deadline(np.inf), mapper=mapper),
        rng,
    )
    initial_states = chain_batch.AdaptationWindow.from_points(
        target, rng.uniform(0.1, 1, (chain_batch.NUTS_CHAIN_COUNT, dimension))
    )
    for index, chain in enumerate(batch.chains):
        chain.state[:], chain.step_size, chain.max_depth = (
            initial_states.get_state(index),
            step_size,
            max_depth,
        )
    return batch


@pytest.mark.parametrize(("step_size", "max_depth"), [(0.3, 10), (0.7, 10), (0.5, 2)])
def test_transition_preserves_target_distribution(step_size, max_depth):
    target = build_log_gamma_target(3)
    draws = build_batch(target, step_size, max_depth=max_depth).draw_samples(1200, 1)[:, :, 0, 50:]
    for coordinate_draws in draws[:-1]:
        assert_quantiles_match(np.exp(coordinate_draws), stats.gamma(2))
    assert draws[-1, 0] == pytest.approx(target.log_density(draws[:-1, 0].T))


def test_compiled_transition_matches_python_implementation(monkeypatch):
    compiled_draws = build_batch(build_log_gamma_target(11), 0.2).draw_samples(4, 1)
    monkeypatch.setattr(chain_batch, "compile_function", lambda function: function)
    assert build_batch(build_log_gamma_target(11), 0.2).draw_samples(4, 1) == pytest.approx(
        compiled_draws, abs=1e-8
    )


def test_draws_are_invariant_to_threading_time_slicing_and_thinning(monkeypatch):
    expected = build_batch(build_log_gamma_target(9), 0.3).draw_samples(24, 1)
    monkeypatch.setattr(chain_batch, "CHUNK_NANOSECONDS", 1e4)
    with open_thread_mapper(2) as mapper:
        batch = build_batch(build_log_gamma_target(9), 0.3, mapper)
        assert np.array_equal(batch.draw_samples(6, 1), expected[..., :6])
        assert np.array_equal(batch.draw_samples(6, 3), expected[..., 8::3])


def test_kinetic_energy_is_gamma_distributed():
    batch = build_batch(build_log_gamma_target(3), 0.7)
    log_densities = batch.draw_samples(1200, 1)[-1]
    kinetic_energy = (batch.get_sample_stats()["energy"] + log_densities)[:, 0, 50:]
    assert kinetic_energy.min() > 0
    assert_quantiles_match(kinetic_energy, stats.gamma(3 / 2))


def test_sample_stats_match_counters_and_thinning_preserves_flags():
    full_batch, thinned_batch = (build_batch(build_log_gamma_target(3), 1.0, max_depth=2) for _ in range(2))
    full_batch.draw_samples(300, 1)
    thinned_batch.draw_samples(100, 3)
    sample_stats = full_batch.get_sample_stats()
    assert sample_stats["diverging"].sum() == full_batch.divergence_count > 0
    assert sample_stats["n_steps"].sum() == sum(chain.leapfrog_count for chain in full_batch.chains)
    assert set(sample_stats["n_steps"][sample_stats["reached_max_treedepth"]]) == {3}
    assert set(sample_stats["tree_depth"].flat) == {1, 2}
    for stat_name, expected in thin_sample_stats(sample_stats, np.arange(2, 300, 3)).items():
        np.testing.assert_array_equal(
            thinned_batch.get_sample_stats()[stat_name], expected, err_msg=stat_name
        )


@pytest.mark.parametrize("fill_value", [-np.inf, np.nan])
def test_support_boundary_is_not_counted_as_divergence(fill_value):
    batch = build_batch(
        AnalyticGradientTarget(lambda x: (np.where(x[:, 0] > 0, -0.5 * x[:, 0] ** 2, fill_value), -x), 1), 0.3
    )
    assert_quantiles_match(batch.draw_samples(800, 1)[0, :, 0], stats.halfnorm())
    assert batch.divergence_count == 0 < batch.chains[0].boundary_count


@pytest.mark.parametrize(
    "target",
    [
        build_quadratic_target(np.full((1, 1), 1e6)),
        AnalyticGradientTarget(
            lambda x: (-np.cosh(30 * x[:, 0]) - 1e9 * np.abs(x[:, 0]), -1e9 * np.sign(x)), 1
        ),
        AnalyticGradientTarget(lambda x: (-0.5 * x[:, 0] ** 2, np.where(x > 0, -x, np.nan)), 1),
    ],
    ids=["a step that is too long", "a leap into overflow", "density without a gradient"],
)
def test_integration_failures_are_counted_as_divergences(target):
    batch = build_batch(target, 0.5)
    batch.draw_samples(20, 1)
    assert batch.divergence_count > 10
    assert not any(chain.boundary_count for chain in batch.chains)
