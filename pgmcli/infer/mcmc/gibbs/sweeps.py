"""Gibbs and cluster updates on a product of tables, written in the compiled subset of Python.

Non-unary tables are raised to the inverse temperature `beta`, which is 1 except during annealing.
"""

import math
from dataclasses import dataclass

from pgmcli.native.python_subset.types import Floats, Ints
from pgmcli.native.python_subset.xoshiro import draw_uniform

LOG_ZERO = -math.inf
ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class FieldIndex:
    """Index arrays that map each table into `log_potentials`. Each array of starts ends with the total."""

    slots: Ints  # each variable's offset in an array over all states; a slot is a (variable, state) pair
    order: Ints  # of the variables in a sweep
    unary_variables: Ints  # by unary table
    unary_offsets: Ints
    unary_strides: Ints
    offsets: Ints  # by non-unary table
    scope_starts: Ints  # by table
    scope_variables: Ints
    scope_strides: Ints
    link_starts: Ints  # by variable; a link is a (table, variable) pair
    link_tables: Ints
    link_strides: Ints
    link_neighbours: Ints  # the other variable of a pairwise table


@dataclass
class FieldPotentials:
    """A field's log potentials. `decompose_potentials` derives the other fields from `log_potentials`."""

    log_potentials: Floats
    unary: Floats  # by slot: the sum of the unary tables
    couplings: Floats  # by table: the Potts coupling, if the table is a Potts term plus unary terms
    pair_fields: Floats  # by slot: the sum of those unary terms
    is_pinned: Ints  # by variable: whether it is in a non-Potts table
    link_couplings: Floats
    unary_log_odds: Floats  # by variable: state 1 minus state 0, in `unary`
    pair_log_odds: Floats  # the same difference in `pair_fields`
    coupling_count: int = 0  # nonzero couplings
    is_ising: bool = False  # no variable is pinned or has more than two states
    baseline: float = 0.0  # the sum of the non-unary tables with every variable in state 0


@dataclass
class GibbsChain:
    potentials: FieldPotentials
    rng_state: Ints
    state: Ints
    cursors: Ints  # by table: the index into `log_potentials` at `state`
    roots: Ints
    flips: Ints
    queue: Ints  # with capacity for every table or variable
    cache: Floats
    scratch: Floats  # by slot
    visit_counts: Ints  # by slot
    reachable: Ints  # by slot: whether it had nonzero conditional probability in any sweep
    wolff_clusters: int = 0  # per step; if nonzero, they replace the Swendsen-Wang update


def colour_graph(layout: FieldIndex, colours: Ints, last_conflict: Ints) -> None:
    """Colour greedily. Variables of one colour share no table, so the CPU pipelines their updates."""
    for variable in range(len(colours)):
        for link in range(layout.link_starts[variable], layout.link_starts[variable + 1]):
            table = layout.link_tables[link]
            for index in range(layout.scope_starts[table], layout.scope_starts[table + 1]):
                if layout.scope_variables[index] < variable:
                    last_conflict[colours[layout.scope_variables[index]]] = variable + 1
        while last_conflict[colours[variable]] == variable + 1:
            colours[variable] += 1


def decompose_potentials(layout: FieldIndex, potentials: FieldPotentials) -> None:
    for slot in range(len(potentials.unary)):
        potentials.unary[slot], potentials.pair_fields[slot] = 0.0, 0.0
    for variable in range(len(potentials.is_pinned)):
        potentials.is_pinned[variable] = 0
    for table in range(len(layout.unary_variables)):
        variable = layout.unary_variables[table]
        for state in range(_count_states(layout, variable)):
            entry = layout.unary_offsets[table] + state * layout.unary_strides[table]
            potentials.unary[layout.slots[variable] + state] += potentials.log_potentials[entry]
    potentials.coupling_count, potentials.baseline = 0, 0.0
    for table in range(len(layout.offsets)):
        potentials.couplings[table] = 0.0
        if not _decompose_potts(layout, potentials, table):
            for index in range(layout.scope_starts[table], layout.scope_starts[table + 1]):
                potentials.is_pinned[layout.scope_variables[index]] = 1
        potentials.coupling_count += int(potentials.couplings[table] != 0)
        potentials.baseline += potentials.log_potentials[layout.offsets[table]]
    _compute_ising_terms(layout, potentials)


def _compute_ising_terms(layout: FieldIndex, potentials: FieldPotentials) -> None:
    potentials.is_ising = True
    for link in range(len(layout.link_tables)):
        potentials.link_couplings[link] = potentials.couplings[layout.link_tables[link]]
    for variable in range(len(potentials.is_pinned)):
        slot, state_count = layout.slots[variable], _count_states(layout, variable)
        log_odds = potentials.unary[slot + 1] - potentials.unary[slot] if state_count > 1 else LOG_ZERO
        potentials.unary_log_odds[variable] = log_odds
        potentials.pair_log_odds[variable] = potentials.pair_fields[slot + 1] if state_count > 1 else 0.0
        potentials.is_ising = potentials.is_ising and state_count <= 2 and potentials.is_pinned[variable] == 0


def _count_states(layout: FieldIndex, variable: int) -> int:
    return layout.slots[variable + 1] - layout.slots[variable]


def _decompose_potts(layout: FieldIndex, potentials: FieldPotentials, table: int) -> bool:
    """Record the coupling and unary terms of `table`; return False unless it has Potts form."""
    index = layout.scope_starts[table]
    u, v = layout.scope_variables[index], layout.scope_variables[index + 1]
    row_stride, column_stride = layout.scope_strides[index], layout.scope_strides[index + 1]
    state_count, arity = _count_states(layout, u), layout.scope_starts[table + 1] - index
    if arity > 2 or state_count != _count_states(layout, v) or state_count < 2:
        return False
    values = potentials.log_potentials[layout.offsets[table] :]
    diagonal_sum = values[0] + values[row_stride + column_stride]
    coupling = (diagonal_sum - values[row_stride] - values[column_stride]) / 2
    if not abs(coupling) < -LOG_ZERO or (coupling < 0 and state_count > 2):
        return False
    for row in range(1, state_count):
        for column in range(1, state_count):
            entry = values[row * row_stride + column * column_stride]
            row_base, column_base = values[row * row_stride], values[column * column_stride]
            residual = entry - row_base - column_base + values[0] - coupling * (1 + int(row == column))
            if not abs(residual) / (1 + abs(entry) + abs(row_base) + abs(column_base)) < ROUNDING_TOLERANCE:
                return False
    potentials.couplings[table] = coupling
    u_fields, v_fields = potentials.pair_fields[layout.slots[u] :], potentials.pair_fields[layout.slots[v] :]
    for state in range(1, state_count):
        u_fields[state] += values[state * row_stride] - values[0] + coupling
        v_fields[state] += values[state * column_stride] - values[0] + coupling
    return True


def update_cursors(layout: FieldIndex, chain: GibbsChain) -> float:
    """Set the cursors from `chain.state`, and return the sum of the non-unary log potentials."""
    starts, scope_variables, strides = layout.scope_starts, layout.scope_variables, layout.scope_strides
    offsets, log_potentials = layout.offsets, chain.potentials.log_potentials
    state, cursors = chain.state, chain.cursors
    total = 0.0
    for table in range(len(offsets)):
        cursor = offsets[table]
        for index in range(starts[table], starts[table + 1]):
            cursor += state[scope_variables[index]] * strides[index]
        cursors[table] = cursor
        total += log_potentials[cursor]
    return total


def _sample_categorical(logits: Floats, rng_state: Ints) -> int:
    """Draw an index with probability proportional to `exp(logits)`. May overwrite `logits`."""
    if len(logits) == 2:
        return int(draw_uniform(rng_state) * (1 + math.exp(min(logits[0] - logits[1], 700.0))) < 1)
    max_logit, total = LOG_ZERO, 0.0
    for index in range(len(logits)):
        max_logit = max(max_logit, logits[index])
    for index in range(len(logits)):
        total += math.exp(logits[index] - max_logit)
        logits[index] = total
    threshold, category = draw_uniform(rng_state) * total, 0
    for index in range(len(logits) - 1):
        category += int(logits[index] < threshold)
    return category


def run_sweep(layout: FieldIndex, chain: GibbsChain, beta: float) -> None:
    """Draw each variable from its full conditional (Geman and Geman 1984), maintaining the cursors."""
    order, slots, starts, tables = layout.order, layout.slots, layout.link_starts, layout.link_tables
    strides = layout.link_strides
    log_potentials, unary = chain.potentials.log_potentials, chain.potentials.unary
    state, cursors, scratch, reachable = chain.state, chain.cursors, chain.scratch, chain.reachable
    for position in range(len(order)):
        variable = order[position]
        slot, old_state, start, end = slots[variable], state[variable], starts[variable], starts[variable + 1]
        state_count = slots[variable + 1] - slot
        for new_state in range(state_count):
            total = 0.0
            for link in range(start, end):
                total += log_potentials[cursors[tables[link]] + (new_state - old_state) * strides[link]]
            scratch[new_state] = unary[slot + new_state] + beta * total
            reachable[slot + new_state] |= int(scratch[new_state] > LOG_ZERO)
        new_state = _sample_categorical(scratch[:state_count], chain.rng_state)
        state[variable] = new_state
        for link in range(start, end):
            cursors[tables[link]] += (new_state - old_state) * strides[link]


def find_root(roots: Ints, variable: int) -> int:
    while roots[variable] != variable:
        roots[variable] = roots[roots[variable]]
        variable = roots[variable]
    return variable


def _sample_bonds(layout: FieldIndex, chain: GibbsChain, beta: float) -> None:
    """Randomly bond pairs whose coupling is satisfied. A cluster's root is its lowest index."""
    starts, scope_variables = layout.scope_starts, layout.scope_variables
    state, roots, couplings = chain.state, chain.roots, chain.potentials.couplings
    for variable in range(len(roots)):
        roots[variable] = variable
    strength, bond_probability = 0.0, 0.0
    for table in range(len(couplings)):
        if abs(couplings[table]) != strength and couplings[table] != 0:
            strength = abs(couplings[table])
            bond_probability = 1 - math.exp(-beta * strength)
        u, v = scope_variables[starts[table]], scope_variables[starts[table] + 1]
        is_satisfied = couplings[table] * (2 * int(state[u] == state[v]) - 1) > 0
        if draw_uniform(chain.rng_state) < bond_probability * int(is_satisfied):
            u, v = find_root(roots, u), find_root(roots, v)
            roots[max(u, v)] = min(u, v)


def shift_clusters(layout: FieldIndex, chain: GibbsChain, beta: float) -> None:
    """Shift each cluster's states cyclically, weighted by its unary terms (Swendsen and Wang 1987)."""
    _sample_bonds(layout, chain, beta)
    slots, state, roots, logits = layout.slots, chain.state, chain.roots, chain.scratch
    unary, pair_fields = chain.potentials.unary, chain.potentials.pair_fields
    is_pinned = chain.potentials.is_pinned
    for slot in range(len(logits)):
        logits[slot] = 0.0
    for variable in range(len(state)):
        roots[variable] = roots[roots[variable]]
        slot, root_slot = slots[variable], slots[roots[variable]]
        state_count = _count_states(layout, variable)
        for shift in range(state_count):
            index = slot + _wrap_state(state[variable] + shift, state_count)
            logit = LOG_ZERO if is_pinned[variable] * shift > 0 else unary[index] + beta * pair_fields[index]
            logits[root_slot + shift] += logit
    for variable in range(len(state)):
        state_count, slot = _count_states(layout, variable), slots[roots[variable]]
        if roots[variable] == variable:
            logits[slot] = _sample_categorical(logits[slot : slot + state_count], chain.rng_state)
        state[variable] = _wrap_state(state[variable] + int(logits[slot]), state_count)


def _wrap_state(state: int, state_count: int) -> int:
    return state - state_count * int(state >= state_count)
