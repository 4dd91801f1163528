"""Answers exact queries on a discrete network, given evidence."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from pgmcli.discrete.bucket_elimination import BucketTree, ImpossibleEvidenceError
from pgmcli.discrete.elimination_order import EliminationOrder, find_stacked_order
from pgmcli.discrete.network import Array, Indices, Network
from pgmcli.discrete.simplify import prune_barren_variables, reduce_network
from pgmcli.limits import MAX_TABLE_ENTRIES

__all__ = ["ExactSolver", "ImpossibleEvidenceError", "TableTooLargeError"]


class TableTooLargeError(Exception):
    """Raised if the best elimination order found needs a table over the size limit."""

    def __init__(self, entry_count: int) -> None:
        super().__init__(entry_count)
        self.entry_count = entry_count  # may overflow a float


class ExactSolver:
    """Queries raise `TableTooLargeError` before allocating, and `ImpossibleEvidenceError` if Z is 0."""

    def __init__(self, network: Network, evidence: Mapping[int, int] | None = None) -> None:
        self._cardinalities = network.cardinalities
        self._evidence = dict(evidence or {})
        self._network = reduce_network(network, self._evidence)
        self._log_z: float | None = None

    @property
    def total_entries(self) -> int:
        """The total table size of one elimination pass over the full network, even if over the limit."""
        return self._order.total_entries

    def compute_max_table_size(self, query_variables: Iterable[int] | None = None) -> int:
        """Return the largest table size for the marginals of `query_variables`, even if over the limit."""
        if query_variables is None:
            return self._order.max_entries
        return _find_network_order(prune_barren_variables(self._network, query_variables)).max_entries

    def compute_log_z(self) -> float:
        """Return the log partition function, summed over the assignments consistent with the evidence."""
        if self._log_z is None:
            self._log_z = self._build_query_tree(()).compute_log_z()
        return self._log_z

    def compute_marginals(self, variables: Iterable[int] | None = None) -> list[Array]:
        """Return the marginal distribution of each of `variables`, or of all variables by default."""
        query_variables = range(len(self._cardinalities)) if variables is None else list(variables)
        self._log_z, marginals = self._build_query_tree(query_variables).calibrate()
        return [marginals[i] if i in marginals else self._build_point_mass(i) for i in query_variables]

    def find_map_assignment(self) -> Indices:
        """Return a most probable joint assignment."""
        return self._insert_evidence(self._full_tree.find_map_assignment())

    def draw_assignments(self, draw_count: int, rng: np.random.Generator) -> Indices:
        """Return `draw_count` independent joint assignments, indexed `[draw, variable]`."""
        return self._insert_evidence(self._full_tree.draw_assignments(draw_count, rng))

    @cached_property
    def _order(self) -> EliminationOrder:
        return _find_network_order(self._network)

    @cached_property
    def _full_tree(self) -> BucketTree:
        return _build_tree(self._network, self._order)

    def _build_query_tree(self, query_variables: Iterable[int]) -> BucketTree:
        network = prune_barren_variables(self._network, query_variables)
        if network is self._network:
            return self._full_tree
        return _build_tree(network, _find_network_order(network))

    def _build_point_mass(self, variable: int) -> Array:
        return (np.arange(self._cardinalities[variable]) == self._evidence.get(variable, 0)).astype(float)

    def _insert_evidence(self, states: Indices) -> Indices:
        states[..., list(self._evidence)] = list(self._evidence.values())
        return states


def _find_network_order(network: Network) -> EliminationOrder:
    return find_stacked_order(network.cardinalities, (block.scopes for block in network.blocks))


def _build_tree(network: Network, order: EliminationOrder) -> BucketTree:
    if order.max_entries > MAX_TABLE_ENTRIES:
        raise TableTooLargeError(order.max_entries)
    return BucketTree(network, order)
