"""Builders of small discrete networks, and their joint tables computed by enumeration."""

import numpy as np

from pgmcli.discrete.network import FactorBlock, Network


def enumerate_log_joint(network, evidence):
    states = np.indices(network.cardinalities)
    log_joint = np.zeros(network.cardinalities)
    for block in network.blocks:
        for row, scope in enumerate(block.scopes):
            log_joint += block.log_tables[row % len(block.log_tables)][tuple(states[scope])]
    for variable, state in evidence.items():
        log_joint[states[variable] != state] = -np.inf
    return log_joint


def generate_network(rng, variable_count=8):
    """Return a network and evidence, with conditionals, zeros, shared tables and degenerate scopes."""
    sizes = rng.choice([1, 2, 2, 3, 3], variable_count)
    blocks = []
    for child in range(2, variable_count):
        scope = np.r_[rng.integers(child, size=rng.integers(3)), child]
        table = rng.dirichlet(np.ones(sizes[child]), (1, *sizes[scope[:-1]]))
        blocks.append(FactorBlock(scope[None], np.log(table), is_conditional=True))
    for _ in range(rng.integers(5)):
        shape, row_count = rng.choice(sizes, rng.integers(4)), rng.integers(1, 4)
        scopes = [[rng.choice(np.flatnonzero(sizes == size)) for size in shape] for _ in range(row_count)]
        log_table = rng.normal(size=(rng.choice([1, row_count]), *shape))
        log_table[rng.random(log_table.shape) < 0.1] = -np.inf
        blocks.append(FactorBlock(np.array(scopes, np.intp), log_table))
    evidence_variables = rng.choice(variable_count, rng.integers(4), replace=False)
    return Network(sizes, blocks), {
        int(variable): int(rng.integers(sizes[variable])) for variable in evidence_variables
    }


def build_lattice(row_count, column_count, coupling=0.4):
    sites = np.arange(row_count * column_count).reshape(row_count, column_count)
    log_potential = coupling * np.array([[[1.0, -1.0], [-1.0, 1.0]]])
    edge_endpoints = [(sites[:-1], sites[1:]), (sites[:, :-1], sites[:, 1:])]
    return Network(
        np.full(sites.size, 2),
        [FactorBlock(np.c_[a.ravel(), b.ravel()], log_potential) for a, b in edge_endpoints],
    )
