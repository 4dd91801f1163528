"""Validates arguments and observations against the distribution of a node."""

from collections.abc import Iterator, Mapping

from pgmcli.distributions import Dirichlet, Elliptical, Lkj, Multinomial, Requirement
from pgmcli.distributions.combinators import strip_truncation
from pgmcli.errors import Diagnostics, Location
from pgmcli.expr.graph import Expr, find_inputs, substitute, to_expr
from pgmcli.expr.ops.arithmetic import split_conjuncts, where
from pgmcli.model.nodes import EMPTY_MASK, Node
from pgmcli.model.provenance import ErrorLocator, InvalidElement

MAX_ASSIGNMENTS = 16  # joint discrete states, each of which may select a different argument column


def check_node(node: Node, locator: ErrorLocator, argument_locations: Mapping[Expr, Location]) -> None:
    """Reject values of `node` that are always invalid, or invalid at `locator.point` if it is set."""
    diagnostics, observation = Diagnostics(), node.observation
    modelled_mask = ~(observation.missing_mask | observation.unmodelled_mask) if observation else to_expr(1)
    reported_arguments: set[str] = set()
    requirements = node.predictable_dist.get_requirements()
    if isinstance(node.dist, Elliptical) and (node.variable is None or (locator.point and not observation)):
        requirements.append(node.dist.require_definite(strict=True))  # required to evaluate the density
    for requirement in requirements:
        for condition, value in _iter_conditions(requirement, locator):
            is_reported = requirement.argument in reported_arguments
            if not is_reported and (element := locator.find_first(modelled_mask & ~condition, value)):
                reported_arguments.add(requirement.argument)
                message = format_argument_error(node, requirement, locator.evaluate_at(value, element))
                location = argument_locations.get(requirement.value, node.location)
                diagnostics.entries += locator.make_error(message, element, location, value).diagnostics
    diagnostics.raise_errors()
    if observation is None and not locator.point:
        return
    values = observation.values if observation else node.expr
    observed_mask = ~(observation.latent_mask | observation.unmodelled_mask if observation else EMPTY_MASK)
    # A missing element must not invalidate its vector.
    checked_values = where(observed_mask, values, 0) if node.dist.event_axes else values
    for conjunct in split_conjuncts(node.dist.is_in_support(checked_values)):
        is_decidable = conjunct.is_fixed or locator.point
        if is_decidable and (element := locator.find_first(observed_mask & ~conjunct, values)):
            message = _format_support_error(node, values, element, locator)
            if isinstance(node.dist, Lkj | Multinomial):  # the error belongs to the draw, not to one element
                element = locator.find_first(observed_mask & ~conjunct) or element
            location = argument_locations.get(values, node.location)
            raise locator.make_error(message, element, location, values, conjunct)


def _format_support_error(node: Node, values: Expr, element: InvalidElement, locator: ErrorLocator) -> str:
    def format_value(expr: Expr) -> str:
        return f"{locator.evaluate_at(expr, element):.7g}" if expr.is_fixed or locator.point else "..."

    if isinstance(node.dist, Lkj):
        return f"`{node.name}` must be symmetric and positive definite, with 1 on its diagonal"
    if isinstance(node.dist, Multinomial):
        return f"the elements of `{node.name}` must be non-negative integers that sum to `n`"
    value, low, high = map(format_value, (values, *node.dist.get_bounds()))
    prefix = f"`{node.name}` cannot be {value}"
    if isinstance(node.dist, Dirichlet):
        return f"{prefix}: its elements must be probabilities that sum to 1"
    if value in (low, high):
        return f"{prefix}: its density at that boundary of its support is zero or infinite"
    number_kind = "an integer" if node.dist.is_discrete else "a number"
    return f"{prefix}: its distribution requires {number_kind} between {low} and {high}"


def format_argument_error(node: Node, requirement: Requirement, value: float) -> str:
    *components, name = requirement.argument.split(".")
    component_text = "".join(f" in component {number}" for number in reversed(components))
    family = getattr(strip_truncation(node.dist), "name", None)
    argument = f"`{name}`{component_text} of `{node.name}`" + (f" ({family})" if family else "")
    return f"{argument} {requirement.message}, but {requirement.value_prefix} {value:.7g}"


def _iter_conditions(requirement: Requirement, locator: ErrorLocator) -> Iterator[tuple[Expr, Expr]]:
    """Yield each form of `requirement` that can be evaluated now, with the value to report."""
    if requirement.condition.is_fixed or (locator.point and not requirement.is_local):
        yield requirement.condition, requirement.value
        return
    scope = locator.scope
    for assignment in scope.enumerate_assignments(find_inputs(requirement.condition), MAX_ASSIGNMENTS):
        condition, value = substitute([requirement.condition, requirement.value], assignment)
        if condition.is_fixed and any(column.numeric is value for column in scope.iter_used_columns()):
            yield condition, value
