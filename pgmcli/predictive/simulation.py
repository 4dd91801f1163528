"""Draw one joint sample of all nodes of a model by ancestral sampling."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmcli.discrete.network import Indices, Network
from pgmcli.discrete.solver import ExactSolver, ImpossibleEvidenceError
from pgmcli.errors import InputError, format_names
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, Expr, broadcast_axes, find_inputs
from pgmcli.expr.ops.arithmetic import where
from pgmcli.failures.formatting import format_failures
from pgmcli.infer.mcmc.gibbs import sweep_loops
from pgmcli.infer.mcmc.gibbs.field import GibbsField as Sweeper
from pgmcli.model import Node
from pgmcli.model.grounding.ground import ground_terms
from pgmcli.model.plates import Plate, get_plate_axes
from pgmcli.model.quadrature_error import find_inaccurate_rules
from pgmcli.model.records import MarkovField
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.predictive.generative import GenerativeProcess, build_process, find_censoring_thresholds
from pgmcli.rewrite.reparameterise.unobserved import gather_unobserved
from pgmcli.rewrite.step import JointDraws
from pgmcli.target.discrete import MAX_EXACT_VARIABLES, MAX_EXACT_WORK

GIBBS_SWEEPS = 1000  # for a field that is too large to sample exactly
MAX_BATCH_ELEMENTS = 1 << 18  # per batch of rejection sampling proposals
MIN_ATTEMPTS, PROPOSAL_BUDGET = 500, 2e7  # attempts per row; the budget, in elements, may allow more
NARROW_PRIORS_HINT = "narrow the priors, or fix some nodes with --set"

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class SimulatedObservation:
    """The simulated data of an observed node, with axes in the order of its plates."""

    values: Array  # NaN where missing; state indices if the node has `states`
    upper_limit_mask: Mask
    lower_limit_mask: Mask


@dataclass(frozen=True)
class Simulation:
    process: GenerativeProcess
    values: Mapping[Expr, Array]
    approximate_nodes: Sequence[str]  # sampled by Gibbs sweeps instead of exactly

    def evaluate_node(self, name: str) -> Array:
        """Return the simulated values of node `name`, with axes in the order of its plates."""
        node = self.process.nodes[name]
        (values,) = evaluate([node.expr], self.values)
        return broadcast_axes(values, node.expr.axes, get_plate_axes(node.plates))[0]

    def make_observation(self, node: Node) -> SimulatedObservation:
        """Apply the missing mask of `node`, and censor the values that are beyond their limits."""
        observation, axes = node.observation, get_plate_axes(node.plates)
        true_values = self.evaluate_node(node.name)
        assert observation
        thresholds = find_censoring_thresholds(self.process.model, node)
        flags = (observation.upper_limit_mask, observation.lower_limit_mask)
        upper, lower = (
            evaluate_fixed(where(flag, observation.values, np.nan) if threshold is None else threshold, axes)
            for flag, threshold in zip(flags, thresholds, strict=True)
        )
        missing_mask = evaluate_fixed(observation.missing_mask, axes) != 0
        upper_mask = (true_values <= upper) & ~missing_mask
        lower_mask = (true_values >= lower) & ~missing_mask
        values = np.select([missing_mask, upper_mask, lower_mask], [np.nan, upper, lower], true_values)
        return SimulatedObservation(values, upper_mask, lower_mask)


def simulate_process(process: GenerativeProcess, rng: np.random.Generator) -> Simulation:
    """Simulate `process`, refining it and retrying while a numerical approximation is inaccurate."""
    rng_state = rng.bit_generator.state
    while True:
        simulation = _simulate_once(process, rng)
        if not (failed_rules := find_inaccurate_rules(process.approximations, simulation.values)):
            return simulation
        if not process.model.is_refinable:
            raise InputError(format_failures([failed_rules[0].failure])[0], hint=NARROW_PRIORS_HINT)
        process = build_process(process.model.refine_quadrature())
        rng.bit_generator.state = rng_state  # new draws would favour values that are easy to integrate


def _simulate_once(process: GenerativeProcess, rng: np.random.Generator) -> Simulation:
    draws = JointDraws({}, 1, rng)
    approximate_nodes: list[str] = []
    with np.errstate(all="ignore"):
        for block, nodes in _list_sampling_blocks(process):
            if isinstance(block, MarkovField):
                approximate_nodes += _sample_field(block, nodes, draws)
            elif isinstance(block, Plate):
                _sample_rows(block, nodes, process, draws)
            else:
                _sample_nodes(nodes, draws)
            for node in nodes:
                _check_finite(node, process, draws)
    return Simulation(process, draws.values, approximate_nodes)


def _list_sampling_blocks(process: GenerativeProcess) -> list[tuple[MarkovField | Plate | str, list[Node]]]:
    """Return the jointly sampled blocks (field, selected plate, chain or node) in topological order."""
    selections = [node for node in process.nodes.values() if node.kind == "selection"]
    fields = {name: field for field in process.fields for name in field.members}
    block_nodes: dict[MarkovField | Plate | str, list[Node]] = {}
    block_inputs: dict[MarkovField | Plate | str, list[Expr]] = {field: [] for field in process.fields}
    for node in process.nodes.values():
        if node.distribution:
            selected_plate = next((s.plates[0] for s in selections if s.plates[0] in node.plates), None)
            block = fields.get(node.name) or selected_plate or (node.cycle or [node])[0].name
            if block not in block_nodes and node.cycle:
                block_nodes[block] = [process.nodes[cycle_node.name] for cycle_node in node.cycle]
            elif not node.cycle:
                block_nodes.setdefault(block, []).append(node)
            block_inputs.setdefault(block, []).extend(node.dist.get_arguments())
    for field in process.fields:
        block_inputs[field] += [term.log_weight for term in field.terms]
    for selection in selections:
        block_inputs[selection.plates[0]].append(selection.expr)
    block_by_variable = {node.variable: block for block, nodes in block_nodes.items() for node in nodes}
    parents = {}
    for block in block_nodes:
        input_blocks = (block_by_variable[variable] for variable in find_inputs(*block_inputs[block]))
        parents[block] = [parent for parent in input_blocks if parent != block]
    return [(block, block_nodes[block]) for block in graphlib.TopologicalSorter(parents).static_order()]


def _get_variable(node: Node) -> Expr:
    assert node.variable is not None
    return node.variable


def _sample_nodes(nodes: Sequence[Node], draws: JointDraws) -> None:
    for node in nodes:
        draws.values[_get_variable(node)] = gather_unobserved(node).draw_values(draws)


def _check_finite(node: Node, process: GenerativeProcess, draws: JointDraws) -> None:
    exempt_mask = evaluate_fixed(process.model.nodes[node.name].exempt_mask, node.axes) != 0
    if not (np.isfinite(draws.values[_get_variable(node)][0]) | exempt_mask).all():
        message = f"`{node.name}` cannot be drawn: prior draws of the arguments give a non-finite value"
        raise InputError(message, node.location, NARROW_PRIORS_HINT)


def _sample_rows(plate: Plate, nodes: Sequence[Node], process: GenerativeProcess, draws: JointDraws) -> None:
    """Sample each row of `plate` by rejection, redrawing all `nodes` until it passes the selections."""
    selections = [n for n in process.nodes.values() if n.kind == "selection" and n.plates[0] is plate]
    element_count, pending_rows = sum(node.size for node in nodes), np.arange(plate.size)
    accepted_values = {_get_variable(node): np.empty((1, *(a.size for a in node.axes))) for node in nodes}
    attempts = 0
    while len(pending_rows):
        if attempts > max(MIN_ATTEMPTS, PROPOSAL_BUDGET / element_count):
            message = f"selection `{selections[0].name}` rejected a row {attempts:,} times"
            message = f"with the values drawn from the priors, {message}"
            raise InputError(message, selections[0].location, NARROW_PRIORS_HINT)
        batch_size = max(1, min(4 * attempts, MAX_BATCH_ELEMENTS // element_count))
        batch = JointDraws(dict(draws.values), batch_size, draws.rng)
        _sample_nodes(nodes, batch)
        all_probabilities = batch.evaluate_exprs([node.expr for node in selections], (plate.axis,))
        probabilities = np.array(all_probabilities)[..., pending_rows]
        probabilities[(probabilities > 1) & ~np.isclose(probabilities, 1)] = 0  # invalid in the density too
        accept_mask = (draws.rng.random(probabilities.shape) < probabilities).all(axis=0)
        done_mask = accept_mask.any(axis=0)
        draw_indices, done_rows = accept_mask.argmax(axis=0)[done_mask], pending_rows[done_mask]
        for variable, values in accepted_values.items():
            axis_index = 1 + variable.axes.index(plate.axis)
            row_values = np.moveaxis(batch.values[variable], axis_index, 1)[draw_indices, done_rows]
            np.moveaxis(values, axis_index, 1)[0, done_rows] = row_values
        pending_rows, attempts = pending_rows[~done_mask], attempts + batch.draw_count
    draws.values.update(accepted_values)


def _sample_field(field: MarkovField, nodes: Sequence[Node], draws: JointDraws) -> Sequence[str]:
    """Sample `field` into `draws`. Return its node names if the sample is approximate."""
    states = {_get_variable(node): (0, len(node.state_labels or ()) - 1) for node in nodes}
    grounding = ground_terms([(term.log_weight, term.axes) for term in field.terms], states, RangeAnalysis())
    network = grounding.to_network(draws.values)
    solver = ExactSolver(network) if len(network.cardinalities) <= MAX_EXACT_VARIABLES else None
    solver = solver if solver and solver.total_entries <= MAX_EXACT_WORK else None
    try:
        state = solver.draw_assignments(1, draws.rng)[0] if solver else _run_gibbs_sweeps(network, draws.rng)
    except ImpossibleEvidenceError:
        names = format_names(field.members)
        message = f"found no state of {names} with nonzero probability under the factors"
        raise InputError(message, nodes[0].location) from None
    for variable, site_indices in grounding.variable_ids.items():
        draws.values[variable] = state[site_indices][None].astype(float)
    return () if solver else field.members


def _run_gibbs_sweeps(network: Network, rng: np.random.Generator) -> Indices:
    sweeper, site_count = Sweeper(network), len(network.cardinalities)
    potentials = sweeper.build_potentials(sweeper.log_potentials)
    chain = sweeper.create_chain(potentials, rng.integers(network.cardinalities), rng)
    if not sweeper.find_feasible_state(chain):
        raise ImpossibleEvidenceError
    state, run_steps = np.empty(site_count), compile_function(sweep_loops.run_steps)
    run_steps(sweeper.layout, chain, GIBBS_SWEEPS, np.zeros(site_count, np.int64), state, np.empty(1))
    return state.astype(np.intp)
