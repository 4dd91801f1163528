"""Test that each move preserves the target distribution, and that the proposal density matches its draws."""

import emcee
import numpy as np
import pytest
from emcee.model import Model
from infer.toy_targets import ToyTarget
from scipy import special, stats

from pgmcli.infer.mcmc.ensemble.moves import IndependenceMove, LocalMove, apply_de_move, apply_hmc_move
from pgmcli.infer.mcmc.student_mixture import StudentMixture

SCALES = np.array([1e-9, 1.0, 1e6])


def build_mixture(rng, scales=SCALES):
    scale_factors = scales[:, None] * (np.eye(3) + 0.2 * rng.normal(size=(2, 3, 3))) * [[[0.4]], [[1.0]]]
    return StudentMixture(
        np.array([0.3, 0.7]), scales * rng.uniform(0, 1.5, (2, 3)), scale_factors, np.array([4.0, 20.0])
    )


@pytest.mark.parametrize("move_name", ["independence", "differential", "hamiltonian", "all"])
def test_move_preserves_target_distribution(move_name):
    rng = np.random.default_rng(1)
    target = ToyTarget(lambda *x: sum(2 * y - np.exp(y) for y in (np.array(x).T / SCALES).T), [0] * 3, SCALES)
    proposal = build_mixture(rng)
    moves = {
        "independence": IndependenceMove(proposal, rng),
        "differential": LocalMove(lambda population: apply_de_move(target.log_density, population, rng)),
        "hamiltonian": LocalMove(lambda population: apply_hmc_move(target, population, proposal, 0.4, rng)),
    }
    initial_points = np.log(rng.gamma(2, size=(4000, 3))) * SCALES
    state = emcee.State(initial_points, target.log_density(initial_points))
    for move in list(moves.values()) * 7 if move_name == "all" else [moves[move_name]] * 20:
        state, _ = move.propose(Model(target.log_density, None, map, None), state)
    assert (state.coords != initial_points).any(axis=1).mean() > 0.8
    assert state.log_prob == pytest.approx(target.log_density(state.coords))
    for column in np.exp(state.coords / SCALES).T:
        assert stats.kstest(column, stats.gamma(2).cdf).pvalue > 1e-4


def test_mixture_density_and_draws_match_scipy():
    rng = np.random.default_rng(2)
    mixture = build_mixture(rng, np.ones(3))
    points = mixture.draw_points(20_000, rng)
    components = list(zip(mixture.weights, mixture.centres, mixture.scale_factors, mixture.dofs, strict=True))
    log_terms = [
        np.log(weight) + stats.multivariate_t(centre, factor @ factor.T, df).logpdf(points)
        for weight, centre, factor, df in components
    ]
    assert mixture.log_density(points) == pytest.approx(special.logsumexp(log_terms, axis=0))

    def marginal_cdf(x):
        return sum(
            weight * stats.t(df, centre[1], np.linalg.norm(factor[1])).cdf(x)
            for weight, centre, factor, df in components
        )

    assert stats.kstest(points[:5000, 1], marginal_cdf).pvalue > 1e-4


def test_em_recovers_mixture_from_weighted_points():
    expected = StudentMixture(
        np.array([0.3, 0.7]), np.array([[-4.0], [4.0]]), np.array([[[0.5]], [[1.0]]]), np.full(2, 8.0)
    )
    actual = StudentMixture(
        np.full(2, 0.5), np.array([[-2.0], [2.0]]), np.full((2, 1, 1), 2.0), expected.dofs
    )
    points = np.linspace(-30, 30, 5000)[:, None]
    for _ in range(40):
        actual = actual.run_em_step(points, 1000 * np.exp(expected.log_density(points)))
    assert actual.weights == pytest.approx(expected.weights, abs=1e-3)
    assert actual.centres == pytest.approx(expected.centres, abs=1e-2)
    assert actual.scale_factors == pytest.approx(expected.scale_factors, abs=1e-2)
