import itertools

import numpy as np
import pytest
from scipy.special import logsumexp
from tables_by_hand import build_lattice, enumerate_log_joint, generate_network

from pgmcli.discrete import bucket_elimination
from pgmcli.discrete import network as tables
from pgmcli.discrete.network import FactorBlock, Network
from pgmcli.discrete.solver import ExactSolver, ImpossibleEvidenceError, TableTooLargeError


@pytest.mark.parametrize("use_low_thresholds", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_solver_matches_enumeration(seed, use_low_thresholds, monkeypatch):
    if use_low_thresholds:
        monkeypatch.setattr(bucket_elimination, "MAX_STORED_ENTRIES", 10)
        monkeypatch.setattr(tables, "SMALL_TABLE_SIZE", 8)
        monkeypatch.setattr(tables, "MIN_INNER_LOOP", 4)
    network, evidence = generate_network(np.random.default_rng(seed))
    log_joint = enumerate_log_joint(network, evidence)
    if log_joint.max() == -np.inf:
        for query_method in (
            ExactSolver.compute_log_z,
            ExactSolver.compute_marginals,
            ExactSolver.find_map_assignment,
        ):
            with pytest.raises(ImpossibleEvidenceError):
                query_method(ExactSolver(network, evidence))
        return
    solver, log_z = ExactSolver(network, evidence), logsumexp(log_joint)
    assert solver.compute_log_z() == pytest.approx(log_z)
    for variable, marginal in enumerate(solver.compute_marginals()):
        expected = np.exp(log_joint - log_z).sum(tuple(set(range(log_joint.ndim)) - {variable}))
        assert marginal == pytest.approx(expected)
        assert solver.compute_marginals([variable])[0] == pytest.approx(expected)
        assert solver.compute_log_z() == pytest.approx(log_z)
    assert log_joint[*solver.find_map_assignment()] == pytest.approx(log_joint.max())


def test_draw_frequencies_match_joint_distribution():
    rng, draw_count = np.random.default_rng(0), 40_000
    log_tables = rng.normal(size=(4, 2, 2))
    log_tables[1, 0, 1] = -np.inf
    network = Network(np.full(5, 2), [FactorBlock(np.array([[0, 1], [1, 2], [2, 3], [3, 0]]), log_tables)])
    log_joint = enumerate_log_joint(network, {3: 1})
    expected = np.exp(log_joint - logsumexp(log_joint))
    frequencies = np.zeros(log_joint.shape)
    np.add.at(
        frequencies, tuple(ExactSolver(network, {3: 1}).draw_assignments(draw_count, rng).T), 1 / draw_count
    )
    assert (abs(frequencies - expected) <= 4.5 * np.sqrt(expected / draw_count)).all()


def test_extreme_conflicting_evidence_does_not_underflow():
    endpoint_factors = FactorBlock(np.array([[0], [2]]), np.array([[0, -5000.0], [-5001.0, 0]]))
    equality_factors = FactorBlock(
        np.array([[0, 1], [1, 2]]), np.array([[[900.0, -np.inf], [-np.inf, 900.0]]])
    )
    solver = ExactSolver(Network(np.full(3, 2), [endpoint_factors, equality_factors]))
    assert solver.compute_marginals()[1][1] == pytest.approx(1 / (1 + np.exp(-1)))
    assert solver.compute_log_z() == pytest.approx(1800 + np.logaddexp(-5000, -5001))


def test_large_lattice_is_rejected_with_required_table_size():
    with pytest.raises(TableTooLargeError) as exc_info:
        ExactSolver(build_lattice(100, 100)).compute_log_z()
    assert exc_info.value.entry_count == 2**101


def test_barren_nodes_are_pruned_before_elimination():
    parent_pairs = list(itertools.combinations(range(40), 2))
    child_scopes = np.c_[parent_pairs, 40 + np.arange(len(parent_pairs))]
    root_priors = FactorBlock(np.arange(40)[:, None], np.log([[0.3, 0.7]]), is_conditional=True)
    network = Network(
        np.full(40 + len(parent_pairs), 2),
        [root_priors, FactorBlock(child_scopes, np.full((1, 2, 2, 2), -np.log(2)), True)],
    )
    assert ExactSolver(network, {40: 1}).compute_marginals([0])[0] == pytest.approx([0.3, 0.7])
    with pytest.raises(TableTooLargeError):
        ExactSolver(network).compute_marginals()
