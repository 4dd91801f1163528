import math

import numpy as np
import pytest
from tables_by_hand import build_lattice

from pgmcli.discrete.elimination_order import find_elimination_order, find_stacked_order


@pytest.mark.parametrize("seed", range(20))
def test_order_cost_matches_simulated_elimination(seed):
    rng = np.random.default_rng(seed)
    cardinalities = rng.integers(2, 5, 30).tolist()
    scopes = [tuple(rng.integers(30, size=rng.integers(4)).tolist()) for _ in range(45)]
    order = find_elimination_order(cardinalities, scopes)
    assert sorted(order.variables) == list(range(30))
    assert order.variables == find_elimination_order(cardinalities, scopes).variables
    active_scopes, table_sizes = list(map(set, scopes)), []
    for variable in order.variables:
        clique = {variable}.union(*(scope for scope in active_scopes if variable in scope))
        active_scopes = [scope for scope in active_scopes if variable not in scope] + [clique - {variable}]
        table_sizes.append(math.prod(cardinalities[index] for index in clique))
    assert (order.max_entries, order.total_entries) == (max(table_sizes), sum(table_sizes))


def test_permuted_lattice_order_has_near_optimal_width():
    network = build_lattice(20, 30)
    permutation = np.random.default_rng(0).permutation(600)
    assert (
        find_stacked_order(
            network.cardinalities, [permutation[block.scopes] for block in network.blocks]
        ).max_entries
        <= 2**22
    )


@pytest.mark.parametrize("get_parent", [lambda child: child - 1, lambda child: child // 2, lambda child: 0])
def test_large_tree_order_creates_only_pairwise_tables(get_parent):
    assert (
        find_elimination_order(
            [3] * 6000, ((get_parent(child), child) for child in range(1, 6000))
        ).max_entries
        == 9
    )
