import numpy as np
import pytest
from tables_by_hand import build_lattice, enumerate_log_joint

from pgmcli.discrete import min_cut
from pgmcli.discrete.network import FactorBlock, Network
from pgmcli.discrete.simplify import reduce_network
from pgmcli.discrete.solver import ExactSolver, ImpossibleEvidenceError


@pytest.mark.parametrize("penalty", [0, 1e15, np.inf])
@pytest.mark.parametrize("seed", range(25))
def test_min_cut_mode_matches_enumeration(seed, penalty):
    rng = np.random.default_rng(seed)
    pair_tables, unary_tables = rng.normal(size=(14, 2, 2)), 2 * rng.normal(size=(9, 2))
    repulsive_mask = pair_tables[:, 0, 0] + pair_tables[:, 1, 1] < pair_tables[:, 0, 1] + pair_tables[:, 1, 0]
    pair_tables[repulsive_mask] = pair_tables[repulsive_mask, ::-1]
    pair_tables[:4, 0, 1] -= penalty
    unary_tables[rng.integers(9), rng.integers(2)] -= penalty
    blocks = [
        FactorBlock(rng.integers(9, size=(14, 2)), pair_tables),
        FactorBlock(np.arange(9)[:, None], unary_tables),
    ]
    network = Network(np.full(9, 2), blocks)
    log_joint = enumerate_log_joint(network, {})
    assert log_joint[*min_cut.find_map_by_min_cut(network)] == pytest.approx(log_joint.max(), abs=1e-9)


@pytest.mark.parametrize("max_capacity", [2**29, 2**10])
def test_lattice_mode_matches_elimination_under_coarse_quantisation(max_capacity, monkeypatch):
    monkeypatch.setattr(min_cut, "MAX_CAPACITY", max_capacity)
    grid_network = build_lattice(8, 12, coupling=0.3)
    unary_factors = FactorBlock(np.arange(96)[:, None], np.random.default_rng(0).normal(size=(96, 2)))
    network = reduce_network(
        Network(grid_network.cardinalities, [*grid_network.blocks, unary_factors]), {5: 1, 40: 0}
    )
    assert (min_cut.find_map_by_min_cut(network) == ExactSolver(network).find_map_assignment()).all()


@pytest.mark.parametrize("bias", [-1e-11, 1e-11])
def test_min_cut_resolves_near_tie(bias):
    unary_factors = FactorBlock(np.array([[0], [1]]), np.array([[0, 0.7 + bias], [0.7, 0]]))
    states = min_cut.find_map_by_min_cut(
        Network(np.full(2, 2), [*build_lattice(1, 2, coupling=5).blocks, unary_factors])
    )
    assert states.tolist() == [bias > 0] * 2


def test_repulsive_non_binary_or_higher_order_network_returns_none():
    assert min_cut.find_map_by_min_cut(build_lattice(2, 2, coupling=-0.1)) is None
    assert min_cut.find_map_by_min_cut(Network(np.array([3]), [])) is None
    assert (
        min_cut.find_map_by_min_cut(
            Network(np.full(3, 2), [FactorBlock(np.array([[0, 1, 2]]), np.zeros((1, 2, 2, 2)))])
        )
        is None
    )


def test_zero_probability_evidence_raises():
    equality_factors = FactorBlock(np.array([[0, 1], [1, 2]]), np.array([[[0, -np.inf], [-np.inf, 0]]]))
    with pytest.raises(ImpossibleEvidenceError):
        min_cut.find_map_by_min_cut(reduce_network(Network(np.full(3, 2), [equality_factors]), {0: 0, 2: 1}))
