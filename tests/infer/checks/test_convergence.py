"""Test that each convergence criterion detects the defect that it checks for."""

import numpy as np
import pytest
from infer.toy_targets import ToyTarget

from pgmcli.errors import join_names
from pgmcli.infer.checks.convergence import ChainDraws, check_convergence
from pgmcli.infer.mcmc.driver import SamplingLoop, StopReason
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import PrimaryParameter

DRAW_SHAPE = (4, 16, 100)  # chain, walker, step


@pytest.fixture
def target():
    toy_target = ToyTarget(None, [0, 0], [1, 1], coordinate_names=["slope", "hidden"])
    toy_target.primary_parameters = [PrimaryParameter("slope")]
    toy_target.draw_primary_values = lambda points, rng: points[:, :1]
    return toy_target


@pytest.fixture
def draws():
    return np.random.default_rng(0).normal(size=(3, *DRAW_SHAPE))


def find_failures(target, draws, ess=1000):
    """Return a (code, parameter) pair for each parameter of each failure, worst first."""
    failures = check_convergence(target, ChainDraws(draws, draws[:1]), ess)
    return [(failure.code, name) for failure in failures for name in failure.parameters or [None]]


def test_independent_draws_pass_convergence_checks(target, draws):
    assert find_failures(target, draws) == []


def test_insufficient_draws_fail_bulk_and_tail_ess(target, draws):
    assert ("low_ess", "slope") in find_failures(target, draws, ess=8000)
    assert ("low_tail_ess", "slope") in find_failures(target, draws, ess=20_000)


@pytest.mark.parametrize(
    ("element_index", "expected_name"), [(0, "slope"), (1, "hidden"), (2, "the log density")]
)
def test_chain_offset_fails_chain_r_hat(target, draws, element_index, expected_name):
    draws[element_index, 0] += 2
    assert ("r_hat", expected_name) in find_failures(target, draws)


def test_walker_offsets_fail_walker_r_hat_but_not_chain_r_hat(target, draws):
    draws[1] += np.resize([-1, 1], 16)[:, None]
    failures = find_failures(target, draws)
    assert ("walker_r_hat", "hidden") in failures and ("short_run", "hidden") in failures
    assert "r_hat" not in dict(failures)


def test_single_stuck_walker_is_reported(target, draws):
    draws[:, 2, 5, 40:] = 0.3
    (failure,) = check_convergence(target, ChainDraws(draws, draws[:1]), 1000)
    assert (failure.code, failure.value, failure.detail) == ("stuck_walkers", 1, "64 walkers")


def test_common_trend_fails_drift_check(target, draws):
    draws[1] += np.linspace(0, 0.5, DRAW_SHAPE[2])
    assert find_failures(target, draws)[0] == ("drift", "hidden")


def test_short_chains_and_nan_draws_fail_convergence_checks(target, draws):
    assert find_failures(target, draws[..., :3], ess=1)
    draws[1, 0, 0, 0] = np.nan
    assert "hidden" in [name for _, name in find_failures(target, draws)]


def test_constant_log_density_passes_convergence_checks(target, draws):
    draws[2] = -1.5
    assert find_failures(target, draws) == []


def test_name_list_is_quoted_and_truncated():
    assert join_names(["a b", "c"]) == "`a b` and `c`"
    assert join_names("abcdef") == "`a`, `b`, `c` and 3 more"


def test_non_mixing_chains_stop_as_stalled_without_deadline(target):
    rng = np.random.default_rng(1)

    class NonMixingSampler:
        chain_count, walker_count, step_cost, state_key = 4, 1, 1e6, ()

        def draw_samples(self, draw_count, thin):
            return rng.normal(size=(3, 4, 1, draw_count)) + np.arange(4)[:, None, None]

    deadline = Deadline(np.inf)
    result = SamplingLoop(target, NonMixingSampler(), Budget([1000], deadline), rng).run_until_converged(100)
    assert result.stop_reason is StopReason.STALLED
    assert result.to_chains("nuts", deadline).convergence_failures[-1].code == "stalled"


def test_repeated_draws_in_tail_are_reported(target, draws):
    draws[0, 0, 0, 10:30] = 6
    assert ("stuck_in_tail", "slope") in find_failures(target, draws, ess=2000)
