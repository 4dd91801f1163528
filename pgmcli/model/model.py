"""Defines `ModelIR`, the validated model that semantic analysis produces."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmcli.errors import InputError, Location
from pgmcli.expr.graph import Array, Expr, count_elements, find_inputs, toposort
from pgmcli.model.nodes import ExtraTerm, Node
from pgmcli.model.plates import Plate
from pgmcli.model.quadrature_error import MAX_QUADRATURE_ORDER, MAX_QUADRATURE_TERMS, Approximation
from pgmcli.model.records import Assertion, MarkovField
from pgmcli.model.scope import Scope
from pgmcli.model.values import Numeric
from pgmcli.spec.records import Spec


@dataclass(frozen=True)
class ModelIR:
    spec: Spec
    scope: Scope
    nodes: Mapping[str, Node]  # in topological order
    argument_locations: Mapping[str, Mapping[Expr, Location]]  # keyed by random node name
    rebuild: Callable[[int], ModelIR]  # builds the model at a given quadrature order
    extra_terms: Sequence[ExtraTerm] = ()
    markov_fields: Sequence[MarkovField] = ()
    outliers: Numeric | None = None
    assertions: Sequence[Assertion] = ()

    @property
    def quadrature_order(self) -> int:
        """Return the resolution multiplier of the quadrature rules: 1, 2, 4, ..."""
        return self.scope.quadrature.order

    @property
    def approximations(self) -> Sequence[Approximation]:
        return self.scope.quadrature.approximations

    @property
    def is_refinable(self) -> bool:
        """Return whether doubling `quadrature_order` stays within the order and memory limits."""
        subexpressions = toposort(rule.fine_estimate for rule in self.approximations)
        sizes = (count_elements(expr.axes) for expr in subexpressions)
        return self.quadrature_order < MAX_QUADRATURE_ORDER and max(sizes, default=0) <= MAX_QUADRATURE_TERMS

    def refine_quadrature(self) -> ModelIR:
        """Rebuild the model, with new variables, at twice the current `quadrature_order`."""
        return self.rebuild(2 * self.quadrature_order)

    @property
    def title(self) -> str:
        return self.spec.title or self.spec.path.stem

    @cached_property
    def random_nodes(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.distribution]

    @cached_property
    def latent_nodes(self) -> list[Node]:
        """Return the random nodes that have unobserved elements."""
        return [node for node in self.random_nodes if node.variable is not None]

    @cached_property
    def declared_nodes(self) -> list[Node]:
        """Return the nodes in declaration order."""
        return [self.nodes[name] for name in self.spec.nodes if name in self.nodes]

    @cached_property
    def _parent_variables(self) -> set[Expr]:
        arguments = (argument for node in self.random_nodes for argument in node.dist.get_arguments())
        return set(find_inputs(*arguments, *(term.log_weight for term in self.extra_terms)))

    def require_distributions(self) -> None:
        for node in self.declared_nodes:
            if node.kind == "structure":
                message = f"`{node.name}` has no `dist` or `value`, so the model has no density"
                hint = "a structure-only spec can be checked and drawn, but not run"
                raise InputError(message, node.location, hint)

    def is_leaf(self, node: Node) -> bool:
        """Return whether no distribution or extra term depends on `node.variable`."""
        return node.variable not in self._parent_variables

    def build_log_term(self, node: Node) -> Expr:
        """Return the term that `node` adds to the joint log density, as `pgm logp` reports it."""
        return node.build_log_term(marginalise_latent=self.is_leaf(node))

    def read_used_columns(self, plate: Plate) -> dict[str, Array | Sequence[str]]:
        """Return the columns of the table of `plate` that the model reads, in file order."""
        columns: dict[str, Array | Sequence[str]] = {}
        plate_columns = (column for column in self.scope.iter_used_columns() if column.plate is plate)
        for column in sorted(plate_columns, key=lambda column: column.table.get_column_index(column.name)):
            if column.numeric is not None or (column.codes is None and column.table.is_numeric(column.name)):
                columns[column.name] = column.table.get_numbers(column.name)
            else:
                codes, labels = column.table.get_levels(column.name)
                columns[column.name] = np.array([*labels, ""], dtype=object)[codes].tolist()
        return columns
