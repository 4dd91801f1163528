"""Lay out a Markov random field for compiled Gibbs sweeps, and initialise chains on it."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from pgmcli.discrete.network import FactorBlock, Network
from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.gibbs import ising, sweep_loops, sweeps
from pgmcli.infer.mcmc.gibbs.sweeps import FieldIndex, FieldPotentials, GibbsChain
from pgmcli.native.python_subset import xoshiro
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.native.python_subset.types import Ints

PENALTY = 25.0  # log potential of a forbidden entry, below the minimum of the allowed entries
SEARCH_STEPS = (30, 300, 3000)

Mask = NDArray[np.bool_]


class GibbsField:
    """A network with its tables concatenated in `log_potentials`. Single-state variables stay at 0."""

    def __init__(self, network: Network) -> None:
        self.sizes, self.blocks = network.cardinalities, network.blocks
        self.log_potentials = np.concatenate([np.empty(0), *(b.log_tables.ravel() for b in self.blocks)])
        self.layout, self._constant_offsets = _build_layout(network)
        colours = np.zeros(len(self.sizes), np.int64)
        compile_function(sweeps.colour_graph)(self.layout, colours, np.zeros(len(colours) + 1, np.int64))
        self.layout.order[:] = np.argsort(colours, kind="stable")
        read_count = int(np.diff(self.layout.link_starts) @ self.sizes)
        general_cost = 12 * self.slot_count + 3 * read_count + 10 * len(self.layout.offsets)
        is_ising = self.build_potentials(self.log_potentials).is_ising
        self.step_cost = 100 + general_cost / (2 if is_ising else 1)  # nanoseconds

    @property
    def slot_count(self) -> int:
        return int(self.layout.slots[-1])

    @property
    def log_constant(self) -> float:
        """The sum of the log tables that have no variables."""
        return float(self.log_potentials[self._constant_offsets].sum())

    def build_potentials(self, log_potentials: Array) -> FieldPotentials:
        unary, pair_fields = np.zeros((2, self.slot_count))
        unary_log_odds, pair_log_odds = np.zeros((2, len(self.sizes)))
        couplings = np.zeros(len(self.layout.offsets))
        link_couplings = np.zeros(len(self.layout.scope_variables))
        is_pinned = np.zeros(len(self.sizes), np.int64)
        ising_terms = link_couplings, unary_log_odds, pair_log_odds
        potentials = FieldPotentials(log_potentials, unary, couplings, pair_fields, is_pinned, *ising_terms)
        compile_function(sweeps.decompose_potentials)(self.layout, potentials)
        return potentials

    def soften_constraints(self, potentials: FieldPotentials) -> FieldPotentials:
        """Return `potentials` with a finite penalty for each forbidden combination of states."""
        finite_values = potentials.log_potentials[np.isfinite(potentials.log_potentials)]
        if len(finite_values) == len(potentials.log_potentials):
            return potentials
        lower_bound = finite_values.min(initial=0) - PENALTY
        soft_potentials = self.build_potentials(np.fmax(potentials.log_potentials, lower_bound))
        soft_potentials.unary[:] = potentials.unary
        soft_potentials.unary_log_odds[:] = potentials.unary_log_odds
        return soft_potentials

    def create_chain(self, potentials: FieldPotentials, state: Ints, rng: Generator) -> GibbsChain:
        cursors = np.zeros(len(self.layout.offsets), np.int64)
        roots, flips = np.zeros((2, len(state)), np.int64)
        queue = np.zeros(max(len(cursors), len(state)) + 1, np.int64)
        visit_counts, reachable = np.zeros((2, self.slot_count), np.int64)
        cache, scratch = np.full(2 * ising.CACHE_SIZE, np.nan), np.zeros(self.slot_count)
        rng_state, state = xoshiro.seed_state(rng), state.astype(np.int64)
        buffers = roots, flips, queue, cache, scratch
        return GibbsChain(potentials, rng_state, state, cursors, *buffers, visit_counts, reachable)

    def is_feasible(self, chain: GibbsChain) -> bool:
        unary_sum = chain.potentials.unary[self.layout.slots[:-1] + chain.state].sum()
        non_unary_sum = compile_function(sweeps.update_cursors)(self.layout, chain)
        return bool(np.isfinite(non_unary_sum + unary_sum + self.log_constant))

    def find_feasible_state(self, chain: GibbsChain) -> bool:
        """Move `chain` to a feasible state by annealing on slower schedules; return whether it succeeded."""
        potentials = chain.potentials
        for step_count in SEARCH_STEPS:
            if self.is_feasible(chain):
                break
            chain.potentials = self.soften_constraints(potentials)
            compile_function(sweep_loops.anneal_chain)(self.layout, chain, np.geomspace(0.01, 10, step_count))
            chain.potentials = potentials
        chain.reachable[:] = 0
        return self.is_feasible(chain)

    def find_infeasible_slots(self, log_potentials: Array, candidate_mask: Mask) -> Mask:
        """Prune slots by arc consistency (Mackworth 1977), stopping once `candidate_mask` is pruned."""
        end_offsets = np.cumsum([block.log_tables.size for block in self.blocks])
        masks = zip(self.blocks, np.split(np.isfinite(log_potentials), end_offsets[:-1]), strict=True)
        constraints = [(b.scopes, mask.reshape(b.log_tables.shape)) for b, mask in masks if not mask.all()]
        pruned_mask, pruned_count = np.zeros(self.slot_count, bool), -1
        while pruned_count < pruned_mask.sum() and not pruned_mask[candidate_mask].all():
            pruned_count = int(pruned_mask.sum())
            for scopes, allowed_mask in constraints:
                self._prune_slots(pruned_mask, scopes, allowed_mask)
        return pruned_mask

    def _prune_slots(self, pruned_mask: Mask, scopes: Ints, allowed_mask: Mask) -> None:
        scope_slots = []
        for position, variables in enumerate(scopes.T, 1):
            states = np.arange(allowed_mask.shape[position])
            valid_mask = states < self.sizes[variables, None]
            slots = self.layout.slots[variables, None] + states * valid_mask
            other_axes = tuple(axis for axis in range(1, allowed_mask.ndim) if axis != position)
            allowed_mask = allowed_mask & np.expand_dims(valid_mask & ~pruned_mask[slots], other_axes)
            scope_slots.append((slots, valid_mask, other_axes))
        for slots, valid_mask, other_axes in scope_slots:
            pruned_mask[slots[valid_mask & ~allowed_mask.any(axis=other_axes)]] = True


def _build_layout(network: Network) -> tuple[FieldIndex, Ints]:
    """Return the index arrays for `network`, and the offsets of its constant tables."""
    sizes, start = network.cardinalities, 0
    offsets, arities, scope_variables, strides = [], [], [], []
    for block in network.blocks:
        block_strides = _compute_strides(block, sizes)
        table_size = block.log_tables[0].size if len(block.log_tables) > 1 else 0
        offsets.append(start + table_size * np.arange(len(block.scopes)))
        arities.append(np.count_nonzero(block_strides, axis=1))
        scope_variables.append(block.scopes[block_strides > 0])
        strides.append(block_strides[block_strides > 0])
        start += block.log_tables.size
    columns = offsets, arities, scope_variables, strides
    offset, arity, variable, stride = (np.concatenate([np.empty(0, np.int64), *x]) for x in columns)
    unary_mask, coupled_mask = np.repeat(arity == 1, arity), arity > 1
    unary_arrays = variable[unary_mask], offset[arity == 1], stride[unary_mask]
    variable, stride, coupled_arity = variable[~unary_mask], stride[~unary_mask], arity[coupled_mask]
    scope_arrays = offset[coupled_mask], _compute_offsets(coupled_arity), variable, stride
    order = np.argsort(variable, kind="stable")
    link_starts = _compute_offsets(np.bincount(variable, minlength=len(sizes)))
    tables = np.repeat(np.arange(len(coupled_arity)), coupled_arity)
    link_arrays = link_starts, tables[order], stride[order], variable[np.minimum(order ^ 1, len(order) - 1)]
    sweep_order = np.zeros(len(sizes), np.int64)
    layout = FieldIndex(_compute_offsets(sizes), sweep_order, *unary_arrays, *scope_arrays, *link_arrays)
    return layout, offset[arity == 0]


def _compute_strides(block: FactorBlock, sizes: Ints) -> Ints:
    """Return strides, `[table, position]`, which are 0 for repeated and single-state variables."""
    scopes, state_shape = block.scopes, block.log_tables.shape[1:]
    axis_strides = np.array([np.prod(state_shape[i + 1 :]) for i in range(len(state_shape))], np.int64)
    strides = axis_strides * (sizes[scopes] > 1)
    for position in range(len(state_shape)):
        for earlier_position in range(position):
            repeat_mask = scopes[:, earlier_position] == scopes[:, position]
            strides[repeat_mask, earlier_position] += strides[repeat_mask, position]
            strides[repeat_mask, position] = 0
    return strides


def _compute_offsets(counts: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
