"""Evaluates the joint log density of a model as written, at one point."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from pgmcli.api.quadrature import refine_until_accurate
from pgmcli.errors import Diagnostics, InputError, Location, OptionStyle, format_names, suggest_name
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, align_axes, broadcast_axes, find_inputs, get_shape
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.failures import Failure
from pgmcli.frontend.declarations.markov_fields import compute_constant_normalisers
from pgmcli.labels import find_labels, format_label
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import format_plates, get_plate_axes
from pgmcli.model.quadrature_error import Approximation, find_inaccurate_rules
from pgmcli.model.values import Labelled, Numeric

COMMAND_LINE = Location("command line", option="values")
OVERRIDE_HINT = "override a node with {option}"
Point = dict[Expr, Array]


@dataclass(frozen=True)
class LogDensityResult:
    terms: dict[str, float]  # one for each random node, factor and selection
    failures: list[Failure]  # why `terms` are unreliable


def evaluate_log_density(
    model: ModelIR, node_values: Mapping[str, str | list[Any]], file: Path | None, style: OptionStyle
) -> LogDensityResult:
    """Evaluate each term of `model` at the point in `file`, overridden by `node_values`."""
    model.require_distributions()
    file_values = _read_point(file) if file else {}
    assignments = {name: (value, Location(str(file))) for name, value in file_values.items()}
    for name, value in node_values.items():
        assignments[name] = _parse_value(value) if isinstance(value, str) else value, COMMAND_LINE

    def check_point(refined: ModelIR) -> tuple[tuple[ModelIR, Point], list[Approximation]]:
        point = _build_point(refined, assignments, style)
        return (refined, point), find_inaccurate_rules(refined.approximations, point)

    (model, point), failed_rules = refine_until_accurate(model, check_point)
    nodes = [node for node in model.declared_nodes if node.distribution]
    terms = {node.name: reduce_sum(_build_log_term(model, node, point), node.term_axes) for node in nodes}
    terms |= {term.name: reduce_sum(term.log_weight, term.axes) for term in model.extra_terms}
    values = (float(np.fmax(value[0], -math.inf)) for value in evaluate(list(terms.values()), point))
    term_values = dict(zip(terms, values, strict=True))
    constants, errors = compute_constant_normalisers(model.markov_fields)
    if errors:
        raise InputError(errors[0], hint="add `normalise: false` to a factor to omit its normaliser")
    term_values |= constants
    return LogDensityResult(term_values, [rule.failure for rule in failed_rules])


def _build_log_term(model: ModelIR, node: Node, point: Mapping[Expr, Array]) -> Expr:
    return node.build_log_term() if node.variable in point else model.build_log_term(node)


def _parse_value(text: str) -> Any:
    try:
        return yaml.load(text, yaml.BaseLoader) if text.startswith("[") else text  # scalars remain strings
    except yaml.YAMLError as error:
        raise InputError(f"`{text}` is not a list", COMMAND_LINE, "write [1, 2] or [a, b]") from error


def _read_point(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the `--at` file: {error.strerror}", Location(str(file))) from error
    except json.JSONDecodeError as error:
        location = Location(str(file), error.lineno, error.colno)
        raise InputError(f"the `--at` file is not JSON: {error.msg}", location) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the `--at` file is not JSON: {error}", Location(str(file))) from error
    if not isinstance(content, dict):
        message = f"the `--at` file must map each latent node to its value, but contains `{content!s:.40}`"
        raise InputError(message, Location(str(file)), 'as in {"slope": 0.5}')
    return content


def _build_point(model: ModelIR, assignments: dict[str, tuple[Any, Location]], style: OptionStyle) -> Point:
    diagnostics, point, formula_assignments = Diagnostics(), {}, []
    for name, (value, location) in assignments.items():
        node = model.nodes.get(name)
        if node is None:
            diagnostics.add_error(f"`{name}` is not a node", location, suggest_name(name, model.nodes))
        elif is_formula(node):
            formula_assignments.append((node, value, location))
        elif node.variable is None:
            diagnostics.add_error(_format_unassignable_error(node), location, OVERRIDE_HINT, option="set")
        else:
            with diagnostics.catch_errors():
                point[node.variable] = _convert_value(node, value, location)
    required_nodes = [node for node in model.latent_nodes if not (node.is_observed and model.is_leaf(node))]
    if missing_names := [node.name for node in required_nodes if node.name not in assignments]:
        name = missing_names[0]
        hint = f"add `{name}` to `values`" if style.is_python else f"add {name}=VALUE, or use --at FILE.json"
        diagnostics.add_error(f"no value is given for {format_names(missing_names)}", hint=hint)
    for node, value, location in formula_assignments:
        if not _matches_formula(node, value, location, point):
            diagnostics.add_error(_format_unassignable_error(node), location, OVERRIDE_HINT, option="set")
    diagnostics.raise_errors()
    return point


def is_formula(node: Node) -> bool:
    """Return whether `node` is fixed or deterministic, with a numeric or categorical value."""
    return node.kind in ("fixed", "deterministic") and isinstance(node.value, Numeric | Labelled)


def _matches_formula(node: Node, value: Any, location: Location, point: Mapping[Expr, Array]) -> bool:
    """Return whether `node` evaluates to `value`, as for a `--set` node that truth.json lists."""
    if not point.keys() >= set(find_inputs(node.expr)):
        return False
    try:
        expected = _convert_value(node, value, location)
    except InputError:
        return False
    actual = broadcast_axes(evaluate([node.expr], point)[0], node.expr.axes, node.axes)
    return np.allclose(expected, actual, rtol=1e-9, atol=0)


def _format_unassignable_error(node: Node) -> str:
    kind = "observed" if node.is_observed else node.kind
    return f"`{node.name}` is {kind}, so it takes no value as an argument"


def _convert_value(node: Node, value: Any, location: Location) -> Array:
    axes, elements = get_plate_axes(node.plates), np.array(value, dtype=object)
    if elements.shape not in ((), get_shape(axes)):
        expected = f"lists of shape {list(get_shape(axes))}" if axes else "one value"
        plates = format_plates(node.plates)
        raise InputError(f"`{node.name}` is indexed by {plates}, so the node takes {expected}", location)
    numbers = np.reshape([_convert_element(node, item, location) for item in elements.flat], elements.shape)
    return align_axes(np.broadcast_to(numbers, (1, *get_shape(axes))), axes, node.axes)


def _convert_element(node: Node, element: Any, location: Location) -> float:
    if element is None and node.is_observed:  # placeholder for an observed element, which is not read
        return math.nan
    if node.state_labels is not None:
        label = format_label(element) if isinstance(element, float) else element
        label = json.dumps(label) if isinstance(label, bool) else label
        (index,) = find_labels([str(label)], node.state_labels)
        if index < 0:
            hint = f"its states are {format_names(node.state_labels)}"
            raise InputError(f"`{label}` is not a state of `{node.name}`", location, hint)
        return index
    value = {"true": 1, "false": 0}.get(element.casefold(), element) if isinstance(element, str) else element
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if math.isnan(number):
        raise InputError(f"`{node.name}` takes numbers, not `{element}`", location)
    return number
