"""Loops over Gibbs and cluster updates, written in the compiled subset of Python."""

from pgmcli.infer.mcmc.gibbs import ising, sweeps
from pgmcli.infer.mcmc.gibbs.sweeps import LOG_ZERO, FieldIndex, GibbsChain, update_cursors
from pgmcli.native.python_subset.types import Floats, Ints


def run_step(layout: FieldIndex, chain: GibbsChain, beta: float) -> float:
    """Run a sweep and any cluster updates, given valid cursors. Return the non-unary log potential."""
    if chain.potentials.is_ising:
        ising.run_sweep(layout, chain, beta)
        if chain.wolff_clusters > 0:
            ising.flip_wolff_clusters(layout, chain, chain.wolff_clusters)
        elif chain.potentials.coupling_count > 0:
            ising.flip_clusters(layout, chain, beta)
        return ising.sum_pair_potentials(layout, chain)
    sweeps.run_sweep(layout, chain, beta)
    if chain.potentials.coupling_count > 0:
        sweeps.shift_clusters(layout, chain, beta)
    return update_cursors(layout, chain)


def run_steps(
    layout: FieldIndex, chain: GibbsChain, thin: int, min_values: Ints, values: Floats, log_densities: Floats
) -> None:
    """Fill `values` and `log_densities` with one draw every `thin` steps."""
    slots, state, visit_counts, unary = layout.slots, chain.state, chain.visit_counts, chain.potentials.unary
    if chain.potentials.is_ising:  # pairwise tables forbid no state
        for slot in range(len(unary)):
            chain.reachable[slot] |= int(unary[slot] > LOG_ZERO)
    else:
        update_cursors(layout, chain)
    for draw_index in range(len(log_densities)):
        row = values[draw_index * len(state) :]
        for _ in range(thin):
            log_density = run_step(layout, chain, 1.0)
            for variable in range(len(state)):
                slot = slots[variable] + state[variable]
                visit_counts[slot] += 1
                log_density += unary[slot]
                row[variable] = min_values[variable] + state[variable]
            log_densities[draw_index] = log_density


def anneal_chain(layout: FieldIndex, chain: GibbsChain, betas: Floats) -> float:
    """Anneal `chain`, a draw at `betas[0]`, and return the log importance weight (Neal 2001)."""
    log_weight, log_density = 0.0, update_cursors(layout, chain)
    for index in range(1, len(betas)):
        log_weight += (betas[index] - betas[index - 1]) * log_density
        log_density = run_step(layout, chain, betas[index])
    return log_weight
