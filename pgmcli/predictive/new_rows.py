"""Rebuild the nodes of a fitted model on new rows, in terms of fitted and new variables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pgmcli.data import DataTable
from pgmcli.dates import attach_date_format, get_date_format
from pgmcli.errors import InputError, format_names, suggest_name
from pgmcli.expr.graph import Expr, find_inputs, make_data
from pgmcli.expr.ops.arithmetic import and_all, where
from pgmcli.expr.ops.indexing import take
from pgmcli.frontend.declarations.nodes import build_distribution, declare_random_node, define_node
from pgmcli.frontend.dependencies import iter_parent_expressions, iter_references
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.frontend.sources import resolve_column_token
from pgmcli.labels import AMBIGUOUS_DATE, find_labels, parse_number
from pgmcli.model.label_order import make_ambiguous_date_error
from pgmcli.model.model import ModelIR
from pgmcli.model.nodes import EMPTY_MASK, Node, NodeObservation
from pgmcli.model.plates import Plate, make_plate
from pgmcli.model.provenance import ErrorLocator
from pgmcli.model.values import Labelled, Numeric
from pgmcli.predictive import partial_evaluation
from pgmcli.predictive.partial_evaluation import USE_RUN_HINT, FittedValues, PartialEvaluator
from pgmcli.spec.expression.ast import ListLiteral, Name, Subscript, Syntax, walk_ast
from pgmcli.spec.records import Identifier, NodeSpec

FORMULA_FIELDS = ("short", "dist", "value", "lower", "upper")
MAX_SUGGESTIONS = 1000  # the number of labels searched for a spelling suggestion


def _find_fitted_labels(labels: Sequence[str], fitted_plate: Plate) -> list[int]:
    """Return each label's index in `fitted_plate`, or -1. `1.10` is not `1.1` if `labels` has both."""
    indices, label_set = find_labels(labels, fitted_plate.labels), set(labels)
    if AMBIGUOUS_DATE in indices:
        date = labels[indices.index(AMBIGUOUS_DATE)]
        message = f"the date `{date}` must be matched with the fitted labels of `{fitted_plate.name}`"
        raise make_ambiguous_date_error(message, [date, *fitted_plate.labels[:3]], None)

    def is_distinct(label: str, match: str) -> bool:
        return label != match and match in label_set and not (parse_number(label) or 0.0).is_integer()

    pairs = zip(labels, indices, strict=True)
    return [-1 if i < 0 or is_distinct(label, fitted_plate.labels[i]) else i for label, i in pairs]


class PredictionModel:
    """A model in which `tables` replace the fitted tables of the same names. Nodes are built lazily."""

    def __init__(self, model: ModelIR, fitted_values: FittedValues, tables: Mapping[str, DataTable]) -> None:
        self.model = model
        self.random_nodes: dict[str, Node] = {}  # in topological order, each with a new variable
        self.excluded_masks: dict[str, Expr] = {}  # per node, the elements that `when` excludes
        self.notes: list[str] = []
        scope = model.scope
        self.plates: dict[Plate, Plate] = {}  # maps each fitted plate to its replacement
        for name, table in tables.items():
            fitted_plate = scope.get_plate(name, model.spec.data[name].location)
            self.plates[fitted_plate] = make_plate(name, table.get_row_labels(), from_data=True, table=table)
        self.shared_plates = self._find_group_plates(fitted_values)
        self._add_new_labels(tables)
        self.scope = replace(
            scope.copy(),
            plates={name: plate and self.plates.get(plate, plate) for name, plate in scope.plates.items()},
            tables={name: plate and self.plates.get(plate, plate) for name, plate in scope.tables.items()},
            explicitly_plated=set(scope.explicitly_plated),
            legacy_labels=False,
            compared_literals={},
            _columns={},
        )
        self._evaluator = PartialEvaluator(fitted_values, self.scope, self.plates, self.shared_plates)
        self._visited_names: set[str] = set()
        self._defined_names: set[str] = set()

    def _find_group_plates(self, fitted: FittedValues) -> set[Plate]:
        """Return the plates of the keyed tables that another new table indexes."""
        spec, group_plates = self.model.spec, set[Plate]()
        formulas = (formula for node in spec.nodes.values() for formula in iter_parent_expressions(node))
        for lookup in (term for f in formulas for term in walk_ast(f) if isinstance(term, Subscript)):
            for plate in fitted.list_indexed_plates(lookup):
                is_keyed = plate in self.plates and spec.data[plate.name].key
                if is_keyed and any(p in self.plates and p is not plate for p in fitted.get_plates(lookup)):
                    group_plates.add(plate)
        return group_plates

    def _add_new_labels(self, tables: Mapping[str, DataTable]) -> None:
        fitted_scope = self.model.scope
        for spec in self.model.spec.plates.values():
            plate, labels = fitted_scope.get_plate(spec.name, spec.location), dict[str, None]()
            for column in (resolve_column_token(token, fitted_scope) for token in spec.levels or ()):
                if (table := tables.get(column.plate.name)) and table.has_column(column.name):
                    labels |= dict.fromkeys(table.get_levels(column.name)[1])
            date_format = get_date_format(plate.labels)
            table_labels = attach_date_format(list(labels), date_format) if labels else []
            indices = _find_fitted_labels(table_labels, plate) if labels else []
            if new_labels := [label for label, index in zip(labels, indices, strict=True) if index < 0]:
                all_labels = attach_date_format([*plate.labels, *new_labels], date_format)
                self.plates[plate] = make_plate(plate.name, all_labels, from_data=True)
                self.shared_plates.add(plate)
                note = f"new labels of `{plate.name}` are drawn from its population distribution"
                self.notes.append(f"{note}: {format_names(new_labels)}")

    def get_random_node(self, name: str) -> Node:
        if name in self.random_nodes:
            return self.random_nodes[name]
        fitted_node, spec = self.model.nodes[name], self._prepare_spec(name)
        self._check_independent(fitted_node)
        excluded_mask = EMPTY_MASK
        if spec.when:
            condition = self._prepare_data_formula(spec.when)
            excluded_mask = ~Lowering(self.scope, prefer_columns=True).lower_numeric(condition).expr
        node = declare_random_node(replace(spec, observed=None), fitted_node.parents, self.scope)
        dist = build_distribution(spec, node.plates, self.scope, {}, unmodelled_mask=excluded_mask)
        for expr in (excluded_mask, *(where(excluded_mask, 0, x) for x in dist.get_arguments())):
            ErrorLocator(self.scope).check_missing_values(expr)
        self._check_compared_labels()
        self.random_nodes[name] = replace(node, distribution=dist, ordered_axis=fitted_node.ordered_axis)
        self.excluded_masks[name] = excluded_mask
        return self.random_nodes[name]

    def _check_compared_labels(self) -> None:
        """Reject a label absent from the fit and the spec, in a column that is compared with a literal."""
        for fitted_column, literals in self.model.scope.compared_literals.items():
            table, name = fitted_column.table, fitted_column.name
            key = self.model.spec.data[fitted_column.plate.name].key
            key_index = table.get_column_index(key.text) if key and table.has_column(key.text) else None
            if key_index == table.get_column_index(name):
                continue  # new rows have new keys
            for column in self.scope.compared_literals:
                if column.plate is not self.plates.get(fitted_column.plate) or column.name != name:
                    continue
                codes, labels = column.table.get_levels(name)
                fitted_labels, sorted_literals = table.get_levels(name)[1], sorted(literals)
                indices = np.maximum(find_labels(labels, fitted_labels), find_labels(labels, sorted_literals))
                if len(rows := np.flatnonzero(np.isin(codes, np.flatnonzero(indices < 0)))):
                    label = labels[codes[rows[0]]]
                    message = f"column `{name}` has `{label}`, which is not in the fitted data, and the model"
                    message += f" compares this column with {format_names(sorted_literals)}"
                    suggestion = suggest_name(label, fitted_labels[:MAX_SUGGESTIONS])
                    hint = suggestion or f"the fitted labels are {format_names(fitted_labels)}"
                    raise InputError(message, column.table.locate_cell(int(rows[0]), name), hint)

    def _check_independent(self, node: Node) -> None:
        for plate in self._evaluator.filter_changed_plates(node.plates):
            if node.is_field_member or plate.axis in (*node.dist.event_axes, node.ordered_axis):
                raise partial_evaluation.make_coupling_error(f"`{node.name}`", plate, node.location)
        for term in self.model.extra_terms:
            is_dependent = node.name in term.parents or node.variable in find_inputs(term.log_weight)
            if is_dependent and term.name in self.model.spec.factors:
                cause = f"the factor `{term.name}` depends on `{node.name}`"
                message = f"{cause}, so new elements of `{node.name}` cannot be drawn"
                raise InputError(message, term.location, USE_RUN_HINT)
        if not node.dist.is_proper:
            message = f"`{node.name}` has an improper prior, so new elements cannot be drawn"
            raise InputError(message, node.location, f"give `{node.name}` a proper distribution")

    def _prepare_spec(self, name: str) -> NodeSpec:
        """Return the partially evaluated spec of node `name`, and define its parents in the scope."""
        fitted_node, spec = self.model.nodes[name], self.model.spec.nodes[name]
        plate = self._evaluator.filter_changed_plates(fitted_node.plates)[0]
        if name in self._visited_names or fitted_node.chain_axis:
            message = f"`{name}` is a Markov chain and cannot be extended to new elements of `{plate.name}`"
            raise InputError(message, fitted_node.location, USE_RUN_HINT)
        if isinstance(spec.value or spec.short, ListLiteral) and fitted_node.plates[0] in self.plates:
            message = f"`{name}` lists a value for each fitted element of `{plate.name}` only"
            raise InputError(message, fitted_node.location, f"move the values of `{name}` to a column")
        self._visited_names.add(name)
        formulas = {key: self._evaluator(getattr(spec, key)) for key in FORMULA_FIELDS if getattr(spec, key)}
        rows = (replace(row, entries=tuple(map(self._evaluator, row.entries))) for row in spec.table or ())
        plate_names = tuple(Identifier(p.name, spec.location) for p in fitted_node.plates)
        spec = replace(spec, **formulas, table=spec.table and tuple(rows))  # type: ignore[arg-type]
        for formula in iter_parent_expressions(spec):
            for reference in iter_references(formula):
                self._define_reference(reference)
        return replace(spec, plate=plate_names) if fitted_node.distribution else spec

    def _prepare_data_formula(self, syntax: Syntax) -> Syntax:
        formula = replace(self._evaluator, columns_first=True)(syntax)
        for reference in iter_references(formula):
            if reference.name in self.model.scope.arrays or not self.model.scope.has_column(reference.name):
                self._define_reference(reference)
        return formula

    def _define_reference(self, reference: Name) -> None:
        """If `reference` names a node on a replaced plate, define its value for the new rows in the scope."""
        name = reference.name
        fitted_node = self.model.nodes.get(name)
        definition = None if reference.table else fitted_node or self.model.scope.arrays.get(name)
        if not definition or name in self._defined_names or self.plates.keys().isdisjoint(definition.plates):
            return
        if fitted_node is None:
            message = f"the array `{name}` has no elements for the new rows"
            hint = f"store the values of `{name}` in columns of the table"
            raise InputError(message, reference.location, hint)
        if fitted_node.distribution:
            self.scope.nodes[name] = self._build_node_value(fitted_node)
        else:
            spec = self._prepare_spec(name)
            self.scope.nodes[name] = define_node(spec, fitted_node.parents, self.scope, {}).value
        self._defined_names.add(name)

    def _build_node_value(self, fitted_node: Node) -> Numeric | Labelled:
        """Return the new observation, else the fitted value with the same label, else a new draw."""
        node = self.get_random_node(fitted_node.name)
        expr, changed_plates = node.expr, [plate for plate in fitted_node.plates if plate in self.plates]
        if self.shared_plates.issuperset(changed_plates):
            pairs = [(plate, self.plates[plate]) for plate in changed_plates]
            indices = {p.axis: make_data(_find_fitted_labels(q.labels, p), [q.axis]) for p, q in pairs}
            is_fitted = and_all(index >= 0 for index in indices.values())
            expr = where(is_fitted, take(fitted_node.expr, indices), expr)
        if fitted_node.is_observed and (observation := self._build_observation(fitted_node)):
            expr = where(observation.latent_mask, expr, observation.values)
        assert isinstance(node.value, Numeric | Labelled)
        return replace(node.value, expr=expr)

    def _build_observation(self, node: Node) -> NodeObservation | None:
        """Return the observation of `fitted_node` in the new table, or None if its columns are missing."""
        spec = self.model.spec.nodes[node.name]
        formulas = (spec.observed, spec.is_upper_limit, spec.is_lower_limit)
        observed, upper, lower = (formula and self._prepare_if_available(formula) for formula in formulas)
        spec = replace(spec, observed=observed, is_upper_limit=upper, is_lower_limit=lower, when=None)
        spec = replace(spec, plate=tuple(Identifier(plate.name, spec.location) for plate in node.plates))
        return declare_random_node(spec, node.parents, self.scope).observation

    def _prepare_if_available(self, syntax: Syntax) -> Syntax | None:
        names = [reference.name for reference in walk_ast(syntax) if isinstance(reference, Name)]
        plates = filter(None, map(self.model.scope.plates.get, names))
        names += [label for plate in plates if plate not in self.plates for label in plate.labels[:1]]
        if any(self.model.scope.has_column(name) and not self.scope.has_column(name) for name in names):
            return None
        if any(name in self.scope.arrays for name in names):
            return None
        formula = self._prepare_data_formula(syntax)
        return None if isinstance(formula, ListLiteral) else formula
