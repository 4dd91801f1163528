"""Test the compiled Gibbs updates and annealed importance sampling against exact enumeration."""

import itertools

import numpy as np
import pytest

from pgmcli.diagnostics.mcmc import compute_ess
from pgmcli.discrete.network import FactorBlock, Network
from pgmcli.infer.mcmc.gibbs import ais, sweep_loops
from pgmcli.infer.mcmc.gibbs.field import GibbsField
from pgmcli.native.python_subset.statements import compile_function

EDGES = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 0], [0, 2]])
UNARY_SCOPES = np.arange(5)[:, None]
STATE_OFFSETS = np.zeros(5, np.int64)


def build_network(kind):
    rng = np.random.default_rng(1)
    state_count = 3 if kind in ("potts", "repulsive", "any") else 2
    blocks = [
        FactorBlock(UNARY_SCOPES, rng.normal(0, 0.5, (5, state_count))),
        FactorBlock(np.empty((1, 0), int), np.array([0.7])),
    ]
    pair_potentials = rng.normal(0, 1, (len(EDGES), state_count, state_count))
    if kind in ("potts", "repulsive"):
        pair_potentials = (
            pair_potentials[:, :1] / 3
            + pair_potentials[:, :, :1] / 3
            + np.eye(3) * (1.2 if kind == "potts" else -1.2)
        )
    if kind == "glass":
        blocks, pair_potentials = blocks[1:], pair_potentials[:, :1, :1] * np.array([[1, -1], [-1, 1]]) / 2
    if kind == "forbidden":
        pair_potentials[:2, 1, 1] = -np.inf
    if kind in ("triple", "any"):
        blocks.append(
            FactorBlock(
                np.array([[0, 1, 3], [3, 4, 3]]),
                rng.normal(0, 0.7, (1, state_count, state_count, state_count)),
            )
        )
    return Network(np.full(5, state_count), [*blocks, FactorBlock(EDGES, pair_potentials)])


def enumerate_states(network):
    states = np.array(list(itertools.product(*map(range, network.cardinalities))))
    log_weights = np.zeros(len(states))
    for block in network.blocks:
        for index, scope in enumerate(block.scopes):
            log_weights += block.log_tables[index % len(block.log_tables)][tuple(states[:, scope].T)]
    return states, log_weights


def initialise_chain(field, seed=0):
    return field.create_chain(
        field.build_potentials(field.log_potentials), np.zeros(5, int), np.random.default_rng(seed)
    )


# The expected number of cluster bonds for each kind of network.
BOND_COUNTS = {"binary": 6, "glass": 6, "potts": 6, "repulsive": 0, "forbidden": 4, "triple": 7, "any": 0}


@pytest.mark.parametrize("kind", BOND_COUNTS)
def test_sweeps_preserve_target_distribution(kind):
    field, (states, log_weights), draw_count = (
        GibbsField(build_network(kind)),
        enumerate_states(build_network(kind)),
        60_000,
    )
    chain, draws, log_densities = initialise_chain(field), np.empty(5 * draw_count), np.empty(draw_count)
    assert chain.potentials.coupling_count == BOND_COUNTS[kind]
    chain.wolff_clusters = 3 * (kind == "glass")
    compile_function(sweep_loops.run_steps)(field.layout, chain, 1, STATE_OFFSETS, draws, log_densities)
    state_indices = np.ravel_multi_index(draws.astype(int).reshape(draw_count, 5).T, field.sizes)
    np.testing.assert_allclose(log_densities + field.log_constant, log_weights[state_indices], atol=1e-12)
    probabilities = np.exp(log_weights - np.logaddexp.reduce(log_weights))
    features = np.c_[
        states, states[:, EDGES[:, 0]] == states[:, EDGES[:, 1]], np.where(probabilities > 0, log_weights, 0)
    ]
    feature_draws = features[state_indices].T
    standard_errors = feature_draws.std(axis=1) / np.sqrt(compute_ess(feature_draws[:, None]))
    assert (abs(feature_draws.mean(axis=1) - probabilities @ features) < 4.5 * standard_errors).all()


@pytest.mark.parametrize("kind", ["binary", "potts", "triple"])
def test_compiled_sweeps_match_python_implementation(kind):
    field, draws = GibbsField(build_network(kind)), []
    for run_sweeps in (sweep_loops.run_steps, compile_function(sweep_loops.run_steps)):
        draws.append(np.empty(5 * 30))
        run_sweeps(field.layout, initialise_chain(field), 2, STATE_OFFSETS, draws[-1], np.empty(30))
    assert draws[0].tolist() == draws[1].tolist()


@pytest.mark.parametrize("kind", BOND_COUNTS)
def test_annealing_estimates_log_z_within_reported_error(kind):
    (states, log_weights), rng = enumerate_states(build_network(kind)), np.random.default_rng(2)
    log_z = np.logaddexp.reduce(log_weights)
    estimate = ais.estimate_log_z(
        GibbsField(build_network(kind)), rng.choice(states, 32, p=np.exp(log_weights - log_z)), rng, map
    )
    assert not estimate.notes
    assert abs(estimate.log_z - log_z) < 4.5 * estimate.error < 0.2


def test_time_limited_annealing_warns_and_error_covers_log_z(monkeypatch):
    site_count, coupling, rng = 20_000, 1.5, np.random.default_rng(3)
    edges = np.c_[np.arange(site_count - 1), np.arange(1, site_count)]
    field = GibbsField(Network(np.full(site_count, 2), [FactorBlock(edges, coupling * np.eye(2)[None])]))
    monkeypatch.setattr(ais, "BUDGET_NANOSECONDS", 2 * 8 * 21 * field.step_cost)
    initial_states = np.cumsum(rng.random((8, site_count)) < 1 / (1 + np.exp(coupling)), axis=1) % 2
    estimate = ais.estimate_log_z(field, initial_states, rng, map)
    assert "weights have high variance" in estimate.notes[0]
    assert abs(estimate.log_z - np.log(2) - (site_count - 1) * np.logaddexp(0, coupling)) < estimate.error
