from dataclasses import replace

import numpy as np
import pytest
from infer.toy_targets import (
    ToyTarget,
    build_bimodal_target,
    build_funnel_target,
    build_gaussian_target,
    log_sum_exp,
    normal_log_pdf,
    run_check,
)

from pgmcli.infer.checks.propriety import check_propriety
from pgmcli.infer.checks.unexplored_mass import check_missed_regions
from pgmcli.infer.mcmc.ensemble.adaptation import ProposalAdapter
from pgmcli.infer.mcmc.ensemble.coverage import check_coverage
from pgmcli.infer.mcmc.student_mixture import StudentMixture
from pgmcli.optimise.multistart.modes import find_modes
from pgmcli.runtime.deadline import Deadline


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


def search_modes(target):
    return find_modes(target, np.random.default_rng(0).spawn(4), Deadline(np.inf))


def test_mode_search_handles_extreme_scale_ratio():
    mean, sds = np.array([3e-19, 2e20]), np.array([1e-20, 1e19])
    target = ToyTarget(
        lambda a, b: normal_log_pdf(a, mean[0], sds[0]) + normal_log_pdf(b, mean[1], sds[1]),
        [0, 0],
        [1, 1],
        flat=True,
    )
    (mode,), _ = search_modes(target)
    assert (mode.point - mean) / sds == pytest.approx(0, abs=0.2)
    assert np.linalg.norm(mode.scale_factor, axis=1) / sds == pytest.approx(1, rel=0.05)


def test_ill_conditioned_julian_date_regression_is_proper():
    days = 2459000 + np.arange(7.0)
    target = ToyTarget(
        lambda a, b: sum(normal_log_pdf(a + b * day, 14, 0.02) for day in days), [0, 0], [1, 1], flat=True
    )
    modes, local_maxima = search_modes(target)
    assert np.linalg.norm(modes[0].scale_factor[1]) == pytest.approx(0.02 / np.sqrt(28), rel=0.05)
    assert check_propriety(target, modes, local_maxima, Deadline(np.inf)) is None


def test_mode_search_finds_each_mode_exactly_once():
    centres = np.arange(-5, 6) * 3.0
    modes, _ = search_modes(
        ToyTarget(lambda x: log_sum_exp(*(normal_log_pdf(x, centre, 0.02) for centre in centres)), [0], [9])
    )
    assert sorted(mode.point[0] for mode in modes) == pytest.approx(centres, abs=0.01)


def test_mode_search_excludes_funnel_neck():
    target = build_funnel_target(9)
    target.bounded_mask[0] = True
    modes, _ = search_modes(target)
    assert abs(modes[0].point[0]) < 10  # the density is maximal at x0 = -40


def build_location_scale_target(observations):
    def log_density(mean, log_sd):
        return log_sd + sum(normal_log_pdf(y, mean, np.exp(log_sd)) for y in observations)

    return ToyTarget(
        log_density, [0, 0], [1, 1e-6], flat=True, bounded_mask=[False, True], coordinate_names=["mean", "sd"]
    )


@pytest.mark.parametrize(
    ("target", "expected_names"),
    [
        (ToyTarget(lambda a, b: normal_log_pdf(a, 1, 0.2), [0, 0], [1, 1], flat=True), {"x1"}),
        (
            ToyTarget(lambda a, b: normal_log_pdf(a + 2.3 * b, 1, 0.2), [0, 0], [1, 1], flat=True),
            {"x0", "x1"},
        ),
        (ToyTarget(lambda a, b: normal_log_pdf(a * b, 1, 0.2), [0, 0], [1, 1], flat=True), {"x0", "x1"}),
        (ToyTarget(lambda a: -np.log(1 + np.exp(-a)), [0], [1], flat=True), {"x0"}),
        (ToyTarget(lambda a: np.log(1e-9 + np.exp(-(a**2))), [0], [1], flat=True), {"x0"}),
        (build_location_scale_target([1.3, 2.0]), {"sd"}),
        (
            ToyTarget(
                lambda s: s + 4 * normal_log_pdf(0, 0, np.exp(s)) - np.exp(s), [0], [1], bounded_mask=[True]
            ),
            {"x0"},
        ),
    ],
    ids=["unused", "sum", "product", "separation", "low plateau", "two readings", "exact fit"],
)
def test_improper_posterior_failure_names_parameters(target, expected_names):
    failure = check_propriety(target, *search_modes(target), Deadline(np.inf))
    assert failure.code in ("improper", "degenerate") and set(failure.parameters) == expected_names


def test_location_scale_posterior_is_proper_with_three_observations():
    target = build_location_scale_target([1.3, 2.0, 0.1])
    assert check_propriety(target, *search_modes(target), Deadline(np.inf)) is None


def test_probe_detects_mode_missing_from_proposal():
    target, rng, deadline = build_bimodal_target(), np.random.default_rng(1), Deadline(np.inf)
    (wide_mode, narrow_mode), _ = search_modes(target)
    tuner = ProposalAdapter(target, 250, rng, deadline)
    (missed_mode,) = check_coverage(
        target, [wide_mode], [tuner.fit_initial_proposal([wide_mode])], rng, deadline
    ).missed_modes
    assert missed_mode.point == pytest.approx(narrow_mode.point, abs=0.01)
    coverage = check_coverage(
        target,
        [wide_mode, narrow_mode],
        [tuner.fit_initial_proposal([wide_mode, narrow_mode])],
        rng,
        deadline,
    )
    assert coverage.missed_modes == coverage.local_gaussians == []


def test_unvisited_mode_is_reported_as_failure():
    target, rng = build_bimodal_target(), np.random.default_rng(2)
    modes, _ = search_modes(target)
    fit = ProposalAdapter(target, 250, rng, Deadline(np.inf)).fit_initial_proposal(modes)
    evidence = {"modes": modes, "log_evidence": fit.log_evidence}
    points = rng.normal(-10, 1, (4, 100, 1))
    (failure,) = run_check(check_missed_regions, target, points, **evidence)
    assert (failure.code, failure.parameters) == ("missed_region", ("x0",))
    points[:, :30] = rng.normal(10, 0.05, (4, 30, 1))
    assert not run_check(check_missed_regions, target, points, **evidence)


def test_proposal_fit_estimates_autocorrelation_time_and_evidence():
    target = build_gaussian_target(np.zeros(3), 2 * np.eye(3))
    tuner, modes = (
        ProposalAdapter(target, 250, np.random.default_rng(3), Deadline(np.inf)),
        search_modes(target)[0],
    )
    proposal_fit = tuner.adapt_proposal(tuner.fit_initial_proposal(modes), modes)
    assert proposal_fit.acceptance > 0.85 and proposal_fit.autocorrelation_time < 1.4
    assert proposal_fit.log_evidence == pytest.approx(1.5 * np.log(8 * np.pi), abs=0.05)


@pytest.mark.parametrize(
    ("log_density", "subsampled_log_density"),
    [
        (lambda x: np.where(x.real > 3, -90 * x, -np.inf), lambda x: np.where(x.real > 2, -90 * x, -np.inf)),
        (lambda x: -200 * (x * x - 9) ** 2 + 20 * x, lambda x: -200 * (x * x - 9) ** 2 - 20 * x),
    ],
    ids=["misses a wall", "prefers the wrong mode"],
)
def test_mode_search_tolerates_biased_subsampled_density(log_density, subsampled_log_density):
    target, subsampled_target = ToyTarget(log_density, [0], [3]), ToyTarget(subsampled_log_density, [0], [3])
    target.cost, target.get_subsampled_density = 100 * subsampled_target.cost, lambda: subsampled_target
    (mode,), _ = search_modes(target)
    assert mode.point[0] == pytest.approx(3, abs=0.02)


def test_probe_detects_wide_component_under_diffuse_prior():
    def log_density(a, b):
        return np.log(np.exp(-(a**2 + b**2) / 2) + 0.003 * np.exp(-((a - 2) ** 2 + b**2) / 30) + 1e-300)

    narrow_prior_target, diffuse_prior_target = (
        ToyTarget(log_density, [0, 0], [1, 1]),
        ToyTarget(log_density, [0, 0], [1e6, 1e6]),
    )
    modes, rng = search_modes(narrow_prior_target)[0][:1], np.random.default_rng(0)
    mixture = StudentMixture.from_modes(modes, 1000)
    proposal_fit = replace(
        ProposalAdapter(narrow_prior_target, 250, rng, Deadline(np.inf)).fit_initial_proposal(modes),
        mixture=mixture,
        proposal=mixture,
    )
    coverage = check_coverage(diffuse_prior_target, modes, [proposal_fit], rng, Deadline(np.inf))
    assert coverage.local_gaussians or coverage.missed_modes
