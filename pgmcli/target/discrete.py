"""Maps the unmarginalised discrete elements of a plan to the variables of a ground network."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pgmcli.discrete.network import Network
from pgmcli.discrete.solver import ExactSolver
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, broadcast_axes, count_elements
from pgmcli.model.plates import get_plate_axes
from pgmcli.native.python_subset.types import Ints
from pgmcli.rewrite import Plan
from pgmcli.target.compiled import CompiledTarget

MAX_EXACT_WORK = 3e7  # table entries, which take about one second
MAX_EXACT_VARIABLES = 5000  # each variable costs a few NumPy calls


class DiscreteVariables:
    """The discrete elements of a point, numbered as in `plan.grounding`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.grounding = plan, plan.grounding
        sizes = {variable: count_elements(variable.axes) for variable in plan.free_variables}
        discrete_mask = np.repeat([variable in plan.state_ranges for variable in sizes], list(sizes.values()))
        self.discrete_indices = np.flatnonzero(discrete_mask)
        self.continuous_indices = np.flatnonzero(~discrete_mask)
        min_values = [min_value for min_value, _ in plan.state_ranges.values()]
        self.min_values = np.repeat(min_values, [count_elements(v.axes) for v in plan.state_ranges])
        variable_ids = np.arange(len(self.discrete_indices))
        self.cardinalities = self.grounding.compute_observed_sizes(plan.graph.latents.values(), variable_ids)
        self.observed_mask = self.cardinalities < self.grounding.sizes
        self.state_offsets = np.cumsum(self.cardinalities) - self.cardinalities  # in the concatenated states

    @cached_property
    def network(self) -> Network:
        """The ground network, which requires that there are no continuous variables."""
        return self.grounding.to_network()

    @property
    def evidence(self) -> dict[int, int]:
        """State 0 for each observed variable: no table depends on it, so it must be counted only once."""
        return dict.fromkeys(np.flatnonzero(self.observed_mask).tolist(), 0)

    @cached_property
    def solver(self) -> ExactSolver:
        return ExactSolver(self.network, self.evidence)

    @property
    def is_tractable(self) -> bool:
        return len(self.cardinalities) <= MAX_EXACT_VARIABLES and self.solver.total_entries <= MAX_EXACT_WORK

    @cached_property
    def storage_dtype(self) -> np.dtype[np.generic]:
        """The smallest dtype that can store a point."""
        magnitude = int(np.abs([self.min_values, self.min_values + self.cardinalities]).max())
        return np.dtype(float) if len(self.continuous_indices) else np.min_scalar_type(-magnitude - 1)

    def split_marginals(self, flat_marginals: Array) -> dict[Expr, Array]:
        """Return `[element, state]` probabilities per variable, in the order of its node's plates."""
        marginals = {}
        for variable, (min_value, max_value) in self.plan.state_ranges.items():
            order = [variable.axes.index(a) for a in get_plate_axes(self.plan.graph.latents[variable].plates)]
            indices = self.grounding.variable_ids[variable].transpose(order).ravel()
            states = np.arange(max_value - min_value + 1) * ~self.observed_mask[indices, None]
            marginals[variable] = flat_marginals[self.state_offsets[indices, None] + states]
        return marginals

    def split_assignment(self, assignment: Ints) -> dict[str, Ints]:
        """Return the states of each node in the joint `assignment`, including observed elements."""
        node_states = {}
        for variable, (min_value, _) in self.plan.state_ranges.items():
            node = self.plan.graph.latents[variable]
            states = assignment[self.grounding.variable_ids[variable]]
            (values,) = evaluate([node.expr], {variable: min_value + states.astype(float)[None]})
            node_values = broadcast_axes(values, node.expr.axes, get_plate_axes(node.plates))[0]
            node_states[node.name] = (node_values - min_value).astype(np.int64)
        return node_states

    def get_element_names(self, indices: Sequence[int]) -> list[str]:
        blocks = {block.variable: block for block in self.plan.sampled_nodes}
        names = [name for v in self.plan.state_ranges for name in blocks[v].list_element_names()]
        return [names[index] for index in indices]


class MixedTarget(CompiledTarget):
    """A target whose points include discrete values, which are not counted as coordinates."""

    @cached_property
    def coordinate_names(self) -> Sequence[str]:
        blocks = (b for b in self.plan.sampled_nodes if b.free_variable not in self.plan.state_ranges)
        return [name for block in blocks for name in block.list_element_names()]

    @cached_property
    def discrete_variables(self) -> DiscreteVariables:
        return DiscreteVariables(self.plan)

    def check_random_states(self, points: Array, rng: np.random.Generator) -> None:
        """Record domain errors at random states of `points`, since no draw has an invalid state."""
        points, variables = points.astype(float), self.discrete_variables
        states = rng.integers(variables.cardinalities, size=(len(points), len(variables.cardinalities)))
        points[:, variables.discrete_indices] = variables.min_values + states
        self.domain_errors.record_points(points, np.full(len(points), -np.inf))
