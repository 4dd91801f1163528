"""Table-free versions of the updates in `sweeps`, for binary pairwise (Ising) fields.

Mispredicted branches cost more here than the arithmetic, so the loops are branchless.
"""

import math

from pgmcli.infer.mcmc.gibbs.sweeps import FieldIndex, GibbsChain, find_root
from pgmcli.native.python_subset.xoshiro import draw_uniform

CACHE_SIZE = 256  # cached probabilities; a regular lattice has few distinct values
MAX_LOG_ODDS = 700.0


def run_sweep(layout: FieldIndex, chain: GibbsChain, beta: float) -> None:
    order, starts, neighbours = layout.order, layout.link_starts, layout.link_neighbours
    couplings = chain.potentials.link_couplings
    unary_log_odds, pair_log_odds = chain.potentials.unary_log_odds, chain.potentials.pair_log_odds
    state, cache, rng_state = chain.state, chain.cache, chain.rng_state
    for position in range(len(order)):
        variable = order[position]
        local_field = pair_log_odds[variable]
        for link in range(starts[variable], starts[variable + 1]):
            local_field += couplings[link] * (2 * state[neighbours[link]] - 1)
        log_odds = min(MAX_LOG_ODDS, max(-MAX_LOG_ODDS, unary_log_odds[variable] + beta * local_field))
        index = 2 * (int(log_odds * 37) & (CACHE_SIZE - 1))
        if cache[index] != log_odds:
            cache[index], cache[index + 1] = log_odds, 1 / (1 + math.exp(-log_odds))
        state[variable] = int(draw_uniform(rng_state) < cache[index + 1])


def flip_clusters(layout: FieldIndex, chain: GibbsChain, beta: float) -> None:
    _sample_bonds(layout, chain, beta)
    state, roots, log_ratios, rng_state = chain.state, chain.roots, chain.scratch, chain.rng_state
    unary_log_odds, pair_log_odds = chain.potentials.unary_log_odds, chain.potentials.pair_log_odds
    cluster_roots, flips = chain.queue, chain.flips
    cluster_count = 0
    for variable in range(len(state)):
        root = roots[roots[variable]]
        roots[variable], cluster_roots[cluster_count], log_ratios[variable] = root, variable, 0.0
        cluster_count += int(root == variable)
        log_odds = unary_log_odds[variable] + beta * pair_log_odds[variable]
        if log_odds != 0:
            log_ratios[root] += (1 - 2 * state[variable]) * log_odds
    for index in range(cluster_count):
        log_ratio = log_ratios[cluster_roots[index]]
        odds = 1.0 if log_ratio == 0 else math.exp(min(-log_ratio, MAX_LOG_ODDS))
        flips[cluster_roots[index]] = int(draw_uniform(rng_state) * (1 + odds) < 1)
    for variable in range(len(state)):
        state[variable] ^= flips[roots[variable]]


def _sample_bonds(layout: FieldIndex, chain: GibbsChain, beta: float) -> None:
    variables, couplings, rng_state = layout.scope_variables, chain.potentials.couplings, chain.rng_state
    state, roots, bonds = chain.state, chain.roots, chain.queue
    strength, bond_probability, bond_count = 0.0, 0.0, 0
    for table in range(len(couplings)):
        coupling = couplings[table]
        if abs(coupling) != strength:
            strength = abs(coupling)
            bond_probability = 1 - math.exp(-beta * strength)
        is_satisfied = state[variables[2 * table]] ^ state[variables[2 * table + 1]] ^ int(coupling > 0)
        bonds[bond_count] = 2 * table
        bond_count += is_satisfied & int(draw_uniform(rng_state) < bond_probability)
    for variable in range(len(roots)):
        roots[variable] = variable
    for bond in range(bond_count):
        u, v = variables[bonds[bond]], variables[bonds[bond] + 1]
        first_root, second_root = find_root(roots, roots[roots[u]]), find_root(roots, roots[roots[v]])
        root = min(first_root, second_root)
        roots[first_root], roots[second_root], roots[u], roots[v] = root, root, root, root


def flip_wolff_clusters(layout: FieldIndex, chain: GibbsChain, cluster_count: int) -> int:
    """Flip Wolff (1989) clusters at beta 1 with no external field. Return the number of flipped spins."""
    starts, neighbours = layout.link_starts, layout.link_neighbours
    couplings = chain.potentials.link_couplings
    state, queue, in_cluster, rng_state = chain.state, chain.queue, chain.flips, chain.rng_state
    for variable in range(len(in_cluster)):
        in_cluster[variable] = 0
    strength, bond_probability, flip_count = 0.0, 0.0, 0
    for _ in range(cluster_count):
        queue[0] = min(int(draw_uniform(rng_state) * len(state)), len(state) - 1)
        in_cluster[queue[0]], queue_head, cluster_size = 1, 0, 1
        while queue_head < cluster_size:
            variable, queue_head = queue[queue_head], queue_head + 1
            spin = state[variable]
            for link in range(starts[variable], starts[variable + 1]):
                coupling, neighbour = couplings[link], neighbours[link]
                if abs(coupling) != strength:
                    strength = abs(coupling)
                    bond_probability = 1 - math.exp(-strength)
                is_satisfied = spin ^ state[neighbour] ^ int(coupling > 0)
                is_bonded = is_satisfied & int(draw_uniform(rng_state) < bond_probability)
                is_added = is_bonded & (1 - in_cluster[neighbour])
                queue[cluster_size], in_cluster[neighbour] = neighbour, in_cluster[neighbour] | is_added
                cluster_size += is_added
        for index in range(cluster_size):
            state[queue[index]] ^= 1
            in_cluster[queue[index]] = 0
        flip_count += cluster_size
    return flip_count


def sum_pair_potentials(layout: FieldIndex, chain: GibbsChain) -> float:
    """Return the sum of the pairwise log potentials at the state of `chain`."""
    variables, state = layout.scope_variables, chain.state
    couplings, pair_log_odds = chain.potentials.couplings, chain.potentials.pair_log_odds
    total = chain.potentials.baseline
    for table in range(len(couplings)):
        total -= couplings[table] * (state[variables[2 * table]] ^ state[variables[2 * table + 1]])
    for variable in range(len(state)):
        total += pair_log_odds[variable] * state[variable]
    return total
