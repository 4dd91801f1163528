"""Sample the posterior predictive distribution of new rows, and summarise it in blocks of rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from operator import call

import numpy as np
from numpy.typing import NDArray

from pgmcli.data import DataTable
from pgmcli.errors import InputError, Location, format_names
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axis, Expr, broadcast_axes, find_inputs, get_shape, toposort
from pgmcli.expr.ops.indexing import restrict, unravel_indices
from pgmcli.infer.checks.quadrature import CHECKED_POINTS
from pgmcli.infer.summary import Summary, summarise_node
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import get_plate_axes
from pgmcli.model.quadrature_error import Approximation, find_inaccurate_rules
from pgmcli.predictive.new_rows import PredictionModel
from pgmcli.predictive.partial_evaluation import FittedValues
from pgmcli.rewrite.reparameterise.unobserved import gather_unobserved
from pgmcli.rewrite.step import JointDraws
from pgmcli.target.draws import NodeDraws
from pgmcli.target.recovery import MIN_BATCH_SIZE, thin_draws

MAX_BLOCK_VALUES = 4_000_000  # in the largest array of one block
MAX_BATCH_VALUES = 60_000  # sampled per batch, so that the arrays fit in the CPU cache
MAX_TOTAL_VALUES = 40_000_000  # above this count the draws are thinned
MIN_DRAWS = 400
MAX_DIAGNOSED_ELEMENTS = 10_000
DEFAULT_DRAW_SHAPE = (4, 1000)  # (chains, draws) for a model with no latent variables

BlockSampler = Callable[[np.random.Generator], NodeDraws]  # samples a block of a node's elements


class Predictor:
    """A posterior predictive sampler. The constructor validates all of `tables` before any sampling."""

    def __init__(self, model: ModelIR, draws: Mapping[Expr, Array], tables: Mapping[str, DataTable]) -> None:
        self._model, self._tables = model, tables
        self.failed_rules: list[Approximation] = []  # inaccurate in the blocks sampled so far
        self._fitted_values = FittedValues(model.scope)
        self._full_model = full_model = PredictionModel(model, self._fitted_values, tables)
        observed_nodes = [node for node in model.declared_nodes if node.is_observed and node.distribution]
        new_nodes = [node for node in observed_nodes if any(plate.name in tables for plate in node.plates)]
        if not new_nodes:
            message = f"no observed node is indexed by {format_names(tables)}, so there is nothing to predict"
            raise InputError(message, Location("--data"), "pass --data for the table of an observed node")
        self._new_nodes = {node.name: full_model.get_random_node(node.name) for node in new_nodes}
        for node in self._new_nodes.values():
            self._check_draws_available(node, draws)
        other_nodes = [node for node in observed_nodes if node not in new_nodes]
        self._replicated_nodes = [node for node in other_nodes if _is_replicable(node, draws)]
        omitted_nodes = [node for node in other_nodes if node not in self._replicated_nodes]
        self.notes = [*full_model.notes, *self._format_notes(omitted_nodes)]

        self.element_count = sum(node.size for node in (*self._new_nodes.values(), *self._replicated_nodes))
        max_draws = max(MIN_DRAWS, MAX_TOTAL_VALUES // self.element_count)
        thinned = {variable: thin_draws(array, max_draws) for variable, array in draws.items()}
        default_draws = thin_draws(np.empty(DEFAULT_DRAW_SHAPE), max_draws)
        self.shape = next(iter(thinned.values()), default_draws).shape[:2]
        self._draw_count = math.prod(self.shape)
        self._draws = {v: array.reshape(self._draw_count, *array.shape[2:]) for v, array in thinned.items()}

    def iter_summaries(self, rng: np.random.Generator, job_count: int) -> Iterator[Summary]:
        """Yield a summary per block. Each has a separate RNG stream, so `job_count` changes no result.

        Stop early if a quadrature rule fails and the model can be refined.
        """
        self._check_approximations(self._model.approximations, self._draws)
        new_blocks = map(self._iter_new_blocks, self._new_nodes)
        replicate_blocks = map(self._iter_replicate_blocks, self._replicated_nodes)
        blocks = chain.from_iterable(chain(new_blocks, replicate_blocks))
        tasks = (partial(self._summarise_block, block, *rng.spawn(1)) for block in blocks)
        pending = takewhile(lambda _: not (self.failed_rules and self._model.is_refinable), tasks)
        with ThreadPoolExecutor(job_count) as pool:  # `buffersize` bounds the memory of finished blocks
            yield from pool.map(call, pending, buffersize=job_count) if job_count > 1 else map(call, pending)

    def _summarise_block(self, block: BlockSampler, rng: np.random.Generator) -> Summary:
        return summarise_node(block(rng), with_diagnostics=self.element_count <= MAX_DIAGNOSED_ELEMENTS)

    def _check_approximations(self, rules: Sequence[Approximation], draws: Mapping[Expr, Array]) -> None:
        step = -(-self._draw_count // CHECKED_POINTS)
        subsample = {variable: array[::step] for variable, array in draws.items()}
        self.failed_rules.extend(find_inaccurate_rules(rules, subsample))

    def _check_draws_available(self, node: Node, draws: Mapping[Expr, Array]) -> None:
        required_variables = find_inputs(*_list_arguments(_list_ancestors(node, self._full_model)))
        for latent in self._model.latent_nodes:
            if latent.variable in required_variables and latent.variable not in draws:
                reason = f"whose {latent.size:,} elements exceed the size limit for saving every draw"
                hint = f"rerun with `marginalise: false` on `{latent.name}`"
                raise InputError(f"`{node.name}` depends on `{latent.name}`, {reason}", latent.location, hint)

    def _format_notes(self, omitted_nodes: Sequence[Node]) -> Iterator[str]:
        tables = self._tables
        for name, node in self._full_model.random_nodes.items():
            row_plates = [plate for plate in self._model.nodes[name].plates if plate.name in tables]
            if name not in self._new_nodes and not self._full_model.shared_plates.issuperset(row_plates):
                yield f"`{node.name}` is redrawn for each row, not conditioned on that row's observed values"
        for node in self._model.declared_nodes:
            if node.kind == "selection" and node.plates[0].name in tables:
                yield f"the predictions are for the full population, before the selection `{node.name}`"
        if omitted_nodes:
            yield f"omitted, with no new rows: {format_names(node.name for node in omitted_nodes)}"

    def _iter_new_blocks(self, name: str) -> Iterator[BlockSampler]:
        model, node = self._full_model, self._new_nodes[name]
        unshared_plates = [new for old, new in model.plates.items() if old not in model.shared_plates]
        splittable_plates = [plate for plate in unshared_plates if plate in node.plates]
        if not splittable_plates:
            yield partial(self._sample_block, model, node)
            return
        row_plate = max(splittable_plates, key=lambda plate: plate.size)
        exprs = toposort(_list_arguments(_list_ancestors(node, model)), lambda expr: not expr.is_fixed)
        shapes = [get_shape(expr.axes) for expr in exprs if row_plate.axis in expr.axes and not expr.is_fixed]
        max_size = max([node.size, *map(math.prod, shapes)])
        block_size = max(1, MAX_BLOCK_VALUES * row_plate.size // (self._draw_count * max_size))
        for start in range(0, row_plate.size, block_size):
            row_mask = np.zeros(row_plate.size, bool)
            row_mask[start : start + block_size] = True
            tables = {**self._tables, row_plate.name: self._tables[row_plate.name].select_rows(row_mask)}
            block_model = PredictionModel(self._model, self._fitted_values, tables)
            yield partial(self._sample_block, block_model, block_model.get_random_node(name))

    def _sample_block(self, model: PredictionModel, node: Node, rng: np.random.Generator) -> NodeDraws:
        ancestors = [(ancestor, gather_unobserved(ancestor)) for ancestor in _list_ancestors(node, model)]
        rules, axes = model.scope.quadrature.approximations, get_plate_axes(node.plates)
        batch_size = self._draw_count if rules else max(MIN_BATCH_SIZE, MAX_BATCH_VALUES // node.size)
        node_draws = np.empty((self._draw_count, *get_shape(axes)))
        for start in range(0, self._draw_count, batch_size):
            batch = slice(start, start + batch_size)
            draws = JointDraws({v: x[batch] for v, x in self._draws.items()}, len(node_draws[batch]), rng)
            for ancestor, sampler in ancestors:
                assert ancestor.variable is not None
                values = sampler.draw_values(draws)
                mask = evaluate_fixed(model.excluded_masks[ancestor.name], ancestor.axes)
                draws.values[ancestor.variable] = np.where(mask, np.nan, values) if mask.any() else values
            self._check_approximations(rules, draws.values)
            node_draws[batch] = broadcast_axes(draws.values[node.expr], node.axes, axes)
        return self._make_node_draws(node, node_draws)

    def _iter_replicate_blocks(self, node: Node) -> Iterator[BlockSampler]:
        """Yield block samplers that replicate the fitted elements of `node`, which has no new rows."""
        indices = np.flatnonzero(evaluate_fixed(node.unmodelled_mask, get_plate_axes(node.plates)) == 0)
        block_size = max(1, MAX_BLOCK_VALUES // self._draw_count)
        for start in range(0, len(indices), block_size):
            yield partial(self._replicate_block, node, indices[start : start + block_size])

    def _replicate_block(self, node: Node, elements: NDArray[np.intp], rng: np.random.Generator) -> NodeDraws:
        axis, axes = Axis("block", len(elements)), get_plate_axes(node.plates)
        indices = unravel_indices(elements, axes, axis) if axes else {}
        dist = node.dist.map_arguments(lambda argument: restrict(argument, indices))
        context = JointDraws(self._draws, self._draw_count, rng).make_draw_context((axis,))
        return replace(self._make_node_draws(node, dist.draw_samples(context)), flat_indices=elements)

    def _make_node_draws(self, node: Node, draws: Array) -> NodeDraws:
        return NodeDraws(
            node.name,
            tuple(plate.name for plate in node.plates),
            tuple(plate.labels for plate in node.plates),
            draws.reshape(*self.shape, -1),
            is_discrete=node.dist.is_discrete,
            states=node.state_labels,
            is_circular=node.dist.is_circular,
        )


def _is_replicable(node: Node, draws: Mapping[Expr, Array]) -> bool:
    is_coupled = node.dist.event_axes or node.chain_axis or node.ordered_axis or node.is_field_member
    if is_coupled or not node.dist.is_proper:
        return False
    return all(variable in draws for variable in find_inputs(*node.dist.get_arguments()))


def _list_ancestors(node: Node, model: PredictionModel) -> list[Node]:
    """Return `node` and its ancestors among the random nodes of `model`, in topological order."""
    required_variables, ancestors = {node.variable}, []
    for candidate in reversed(model.random_nodes.values()):
        if candidate.variable in required_variables:
            ancestors.append(candidate)
            required_variables.update(find_inputs(*candidate.dist.get_arguments()))
    return ancestors[::-1]


def _list_arguments(nodes: Sequence[Node]) -> list[Expr]:
    return [argument for node in nodes for argument in node.dist.get_arguments()]
