import numpy as np
import pytest
from infer.toy_targets import ToyTarget

from pgmcli.infer.mcmc.ensemble.adaptation import ProposalAdapter
from pgmcli.infer.mcmc.ensemble.moves import Population
from pgmcli.infer.mcmc.ensemble.surrogate import Surrogate
from pgmcli.infer.mcmc.student_mixture import StudentMixture
from pgmcli.optimise.multistart.modes import find_modes
from pgmcli.runtime.deadline import Deadline

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def build_skewed_target():
    return ToyTarget(lambda a, b: 4 * a - np.exp(a) - (b - 0.6 * a**2) ** 2 / 2, [2, 1], [1, 1])


def find_target_modes(target):
    return find_modes(target, np.random.default_rng(0).spawn(4), Deadline(np.inf))[0]


def test_surrogate_is_accurate_near_mode_and_zero_in_far_tail():
    target, rng = build_skewed_target(), np.random.default_rng(0)
    modes = find_target_modes(target)
    training_points, test_points = (
        StudentMixture.from_modes(modes, 30, scale).draw_points(60, rng) for scale in (1.7, 0.8)
    )
    surrogate = Surrogate(modes[0], Population(training_points, target.log_density(training_points)))
    errors = [
        approximation.log_density(test_points) - target.log_density(test_points)
        for approximation in (surrogate, StudentMixture.from_modes(modes, 60))
    ]
    assert np.std(errors[0]) < np.std(errors[1]) / 5
    assert surrogate.log_density(np.array([[50.0, 0]])) == -np.inf


def test_expensive_density_is_tuned_within_evaluation_budget():
    target, batch_sizes = build_skewed_target(), []
    modes, log_density = find_target_modes(target), target.log_density
    target.cost, target.log_density = (
        1e6,
        lambda points: batch_sizes.append(len(points)) or log_density(points),
    )
    tuner = ProposalAdapter(target, 500, np.random.default_rng(0), Deadline(np.inf))
    initial_fit = tuner.fit_initial_proposal(modes)
    tuned_fit = tuner.adapt_proposal(initial_fit, modes)
    assert sum(batch_sizes) < 200
    initial_time, tuned_time = (
        tuner._evaluate_proposal(fit.mixture, modes, 0.05, 20_000, None).autocorrelation_time
        for fit in (initial_fit, tuned_fit)
    )
    assert tuned_time < 1.4 < initial_time
