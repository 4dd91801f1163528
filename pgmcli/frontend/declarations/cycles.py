"""Defines nodes that depend on themselves through `shift`: random walks, recurrences and HMMs."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.errors import InputError, Location, format_names
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, iota, make_input
from pgmcli.frontend import dependencies
from pgmcli.frontend.builtins.series import RowGroups, bind_shift_arguments, build_row_groups
from pgmcli.frontend.declarations.nodes import (
    attach_distribution,
    build_distribution,
    declare_random_node,
    define_node,
    get_formula,
)
from pgmcli.frontend.declarations.recurrences import lower_recurrence
from pgmcli.frontend.dependencies import Parents, iter_parent_expressions, iter_references
from pgmcli.frontend.lowering.expressions import Lowering
from pgmcli.model.missing import propagate_max_tag
from pgmcli.model.nodes import Node
from pgmcli.model.plates import Plate, get_plate_axes
from pgmcli.model.scope import Scope
from pgmcli.model.values import Labelled, Numeric, to_numeric
from pgmcli.spec.expression.ast import Call, Syntax, walk_ast
from pgmcli.spec.records import NodeSpec

ShiftCalls = Sequence[tuple[Call, dict[str, Syntax]]]
Specs = Mapping[str, NodeSpec]
ArgumentLocations = Mapping[str, dict[Expr, Location]]


def define_component(
    specs: Specs, parents: Parents, scope: Scope, argument_locations: ArgumentLocations
) -> list[Node]:
    """Define the nodes of `specs`, which form one strongly connected component of the graph."""
    name, *other_names = specs
    if other_names or name in parents[name]:
        return _define_cycle(specs, parents, scope, argument_locations)
    return [define_node(specs[name], tuple(parents[name]), scope, argument_locations[name])]


def _define_cycle(specs: Specs, parents: Parents, scope: Scope, locations: ArgumentLocations) -> list[Node]:
    """Define the nodes of a cycle: first the random nodes, in sampling order, then the others."""
    if any(spec.is_invalid for spec in specs.values()):
        raise InputError()
    cycle_parents = {name: {p: parents[name][p] for p in parents[name] if p in specs} for name in specs}
    shifts = list(_iter_cycle_shifts(specs))
    random_specs = {name: spec for name, spec in specs.items() if get_formula(spec) is None}
    if not shifts or not all(spec.dist or spec.short or spec.table for spec in random_specs.values()):
        raise dependencies.make_cycle_error(cycle_parents, scope)
    random_nodes = {n: declare_random_node(specs[n], tuple(parents[n]), scope) for n in random_specs}
    plate = _infer_cycle_plate(shifts, random_nodes, specs, scope)
    cycle = _Cycle(specs, parents, cycle_parents, plate, _resolve_cycle_groups(shifts, plate, specs, scope))
    order = cycle.sort_nodes(random_nodes, scope.copy())
    scope.nodes |= {name: node.value for name, node in random_nodes.items()}
    deterministic_nodes = []
    for names, is_recursive in cycle.find_deterministic_components():
        if is_recursive:
            component_nodes = cycle.define_recurrence([name for name in order if name in names], scope)
        else:
            component_nodes = [define_node(specs[names[0]], tuple(parents[names[0]]), scope, {})]
        scope.nodes |= {node.name: node.value for node in component_nodes}
        deterministic_nodes += component_nodes
    members: list[Node] = []
    initial_mask = cycle.initial_mask
    for name in filter(random_nodes.__contains__, order):
        node = attach_distribution(specs[name], random_nodes[name], scope, locations[name], initial_mask)
        members.append(replace(node, chain_axis=plate.axis, cycle=members))
    return [*members, *deterministic_nodes]


def _iter_cycle_shifts(specs: Specs) -> Iterator[tuple[Call, dict[str, Syntax]]]:
    for expression in (expression for spec in specs.values() for expression in iter_parent_expressions(spec)):
        for call in walk_ast(expression):
            if isinstance(call, Call) and call.function.name == "shift":
                args = bind_shift_arguments(call)
                if any(name.name in specs and not name.table for name in iter_references(args["v"])):
                    yield call, args


def _infer_cycle_plate(shifts: ShiftCalls, nodes: Mapping[str, Node], specs: Specs, scope: Scope) -> Plate:
    calls_by_plate = {scope.resolve_plate(args["plate"]): call for call, args in shifts if "plate" in args}
    if len(calls_by_plate) > 1:
        plate_names = format_names(plate.name for plate in calls_by_plate)
        message = f"the cycle of {format_names(specs)} must shift along one plate, not along {plate_names}"
        raise InputError(message, list(calls_by_plate.values())[1].location)
    plates = set(calls_by_plate) or {plate for node in nodes.values() for plate in node.plates}
    plates = plates or {p for spec in specs.values() for p in scope.resolve_plate_tokens(spec.plate or ())}
    if len(plates) != 1:
        hint = "write `shift(v, plate)`"
        message = f"`shift` requires the `plate` argument in the cycle of {format_names(specs)}"
        raise InputError(message, shifts[0][0].location, hint)
    return plates.pop()


def _resolve_cycle_groups(shifts: ShiftCalls, plate: Plate, specs: Specs, scope: Scope) -> RowGroups:
    groupings = [build_row_groups(Lowering(scope), plate, args.get("within")) for _, args in shifts]
    if any(spec.first for spec in specs.values()):
        for groups, (call, _) in zip(groupings[1:], shifts[1:], strict=True):
            if not np.array_equal(groups.first_rows, groupings[0].first_rows):
                message = f"with `first`, every `shift` of {format_names(specs)} must have the same `within`"
                raise InputError(message, call.location)
    return next((groups for groups in groupings if not groups.is_contiguous), groupings[0])


@dataclass
class _Cycle:
    specs: Specs
    parents: Parents
    cycle_parents: Parents
    plate: Plate
    groups: RowGroups

    @property
    def initial_mask(self) -> Expr:
        return ~self.groups.find_lagged_rows(1)[0]

    def find_deterministic_components(self) -> list[tuple[list[str], bool]]:
        """Return the deterministic components, parents first, each with whether it is recursive."""
        graph = {name: self.cycle_parents[name] for name, spec in self.specs.items() if get_formula(spec)}
        components = dependencies.find_strong_components(graph)
        return [(names, len(names) > 1 or names[0] in graph[names[0]]) for names in components]

    def sort_nodes(self, random_nodes: Mapping[str, Node], scope: Scope) -> list[str]:
        """Sort the nodes by zero-lag dependency, using placeholders; reject cycles and forward references."""
        placeholders, input_exprs = {}, {}
        for name, node in random_nodes.items():
            assert isinstance(node.value, Numeric | Labelled)
            placeholders[name] = make_input(name, node.axes)
            scope.nodes[name] = replace(node.value, expr=placeholders[name])
        for names, is_recursive in self.find_deterministic_components():
            if not is_recursive:
                scope.nodes[names[0]] = define_node(self.specs[names[0]], (), scope, {}).value
                continue
            for name, (placeholder, node) in self._define_on_placeholders(names, scope).items():
                placeholders[name], input_exprs[name] = placeholder, [node.expr]
        for name, node in random_nodes.items():
            spec = self.specs[name]
            dist = build_distribution(spec, node.plates, scope, {}, self.initial_mask, node.unmodelled_mask)
            input_exprs[name] = list(dist.get_arguments())
        zero_lag_parents: Parents = {name: {} for name in placeholders}
        for name, exprs in input_exprs.items():
            for parent, placeholder in placeholders.items():
                location = self.cycle_parents[name].get(parent, self.specs[name].location)
                max_offset = self._compute_max_offset(exprs, placeholder, placeholders[name])
                if max_offset > 0:
                    hint = f"a cycle requires `shift` with a positive `by` along `{self.plate.name}`"
                    message = f"`{name}` is on a cycle, and uses later elements of `{parent}`"
                    raise InputError(message, location, hint)
                if max_offset == 0:
                    zero_lag_parents[name][parent] = location
        try:
            return list(graphlib.TopologicalSorter(zero_lag_parents).static_order())
        except graphlib.CycleError:
            raise dependencies.make_cycle_error(zero_lag_parents, scope) from None

    def _compute_max_offset(self, exprs: Sequence[Expr], parent: Expr, child: Expr) -> float:
        """Return the largest offset from an element of `child` to an element of `parent` in `exprs`."""
        axis, max_offset = self.plate.axis, -1.0
        for expr in exprs:
            max_index = propagate_max_tag(expr, {parent: iota(axis) + 1})
            if axis in parent.axes and axis in child.axes:
                max_offset = max(max_offset, float(evaluate_fixed(max_index - iota(axis) - 1).max()))
            elif evaluate_fixed(max_index).any():
                max_offset = max(max_offset, 0 if axis not in parent.axes else 1)
        return max_offset

    def _define_on_placeholders(self, names: Sequence[str], scope: Scope) -> dict[str, tuple[Expr, Node]]:
        """Return a placeholder and a definition for each of `names`, inferring plates to a fixed point."""
        specs = {name: self.specs[name] for name in names}
        plates = {n: scope.resolve_plate_tokens(specs[n].plate or ()) or (self.plate,) for n in names}
        scope.explicitly_plated.update(name for name in names if specs[name].plate)
        rule_count = len(scope.quadrature.approximations)
        while True:
            del scope.quadrature.approximations[rule_count:]
            placeholders = {name: make_input(name, get_plate_axes(plates[name])) for name in names}
            scope.nodes |= {name: Numeric(placeholders[name], plates[name]) for name in names}
            nodes = {name: define_node(specs[name], tuple(self.parents[name]), scope, {}) for name in names}
            if all(set(node.plates) <= set(plates[name]) for name, node in nodes.items()):
                break
            plates = {name: tuple(dict.fromkeys([*plates[name], *nodes[name].plates])) for name in names}
        for name, node in nodes.items():
            assert node.value
            nodes[name] = replace(node, value=to_numeric(node.value, node.location))
        return {name: (placeholders[name], nodes[name]) for name in names}

    def define_recurrence(self, names: Sequence[str], scope: Scope) -> list[Node]:
        definitions = self._define_on_placeholders(names, scope).values()
        formulas = {placeholder: node.expr for placeholder, node in definitions}
        solutions = lower_recurrence(formulas, self.groups, self.specs[names[0]].location)
        scope.quadrature.substitute_placeholders(dict(zip(formulas, solutions, strict=True)))
        nodes = []
        for (_, node), expr in zip(definitions, solutions, strict=True):
            node = replace(node, value=Numeric(expr, node.plates))
            nodes.append(replace(node, kind="fixed" if expr.is_fixed else "deterministic"))
        return nodes
