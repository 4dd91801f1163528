import numpy as np
import pytest
from infer.toy_targets import run_check
from scipy import stats

from pgmcli.infer.checks.unexplored_mass import check_missed_tails
from pgmcli.infer.pipeline import build_inference_plan, compile_target


@pytest.mark.parametrize(
    ("weight", "sd", "is_reported"), [(0.005, 30, True), (0.005, 3, False), (1e-4, 90, False)]
)
def test_unexplored_tail_is_reported_only_with_high_mass_and_variance(build_model, weight, sd, is_reported):
    spec = f"""
        nodes:
          m: mixture([{1 - weight}, {weight}], [normal(0, 1), normal(0, {sd})])
          y: {{dist: 'normal(m, 1e4)', observed: 0}}
    """
    target = compile_target(build_inference_plan(build_model(spec), 1), 1)
    central_draws = np.random.default_rng(0).normal(size=(8, 250, 1))
    failures = run_check(check_missed_tails, target, central_draws, 2000)
    assert bool(failures) == is_reported
    if is_reported:
        tail_bounds = np.array([central_draws.min(), -central_draws.max()])
        tail_mass = (
            (1 - weight) * stats.norm.cdf(tail_bounds) + weight * stats.norm.cdf(tail_bounds / sd)
        ).sum()
        assert failures[0].code == "missed_tail"
        assert failures[0].value == pytest.approx(tail_mass, rel=0.05)
