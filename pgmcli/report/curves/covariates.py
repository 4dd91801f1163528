"""Select the observed node to plot, its covariates and its error bars."""

import math
from dataclasses import dataclass, replace

from pgmcli.distributions import Mixture, ScalarFamily, Truncated
from pgmcli.expr.graph import Expr, find_inputs, toposort
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.transcendental import hypot
from pgmcli.model import ModelIR, Node
from pgmcli.model.graph.separation import find_reachable_nodes
from pgmcli.model.values import Column
from pgmcli.report.curves.components import CentreComponent, compute_fitted_value, get_row_latents
from pgmcli.report.text.formatting import MATH_DELIMITER, escape_dollars, has_unpaired_dollar

QUADRATURE_OPS = (hypot, ops.sqrt, ops.add, ops.square)


@dataclass(frozen=True)
class Covariate:
    label: str
    values: Expr  # constant, indexed by the rows
    source_column: Expr | None = None  # the column that `values` is computed from
    true_value: Expr | None = None  # the latent variable that `values` measures
    error: Expr | None = None


def select_plot_node(model: ModelIR) -> Node | None:
    plot_spec = model.spec.report.plot
    if plot_spec and plot_spec.y:
        return model.nodes[plot_spec.y.text]
    nodes = (node for node in model.declared_nodes if node.is_observed and len(node.plates) == 1)
    candidates = [n for n in nodes if n.state_labels is None and compute_fitted_value(model, n) is not None]

    def count_ancestors(node: Node) -> int:
        return len(find_reachable_nodes(node.parents, lambda name: model.nodes[name].parents))

    # If both x and y are observed nodes, y is the one with more ancestors.
    return max(reversed(candidates), key=count_ancestors, default=None)


def has_plot_outlier_scores(model: ModelIR) -> bool:
    """Return whether `report.outliers` is indexed by the rows of the fit figure."""
    node = select_plot_node(model)
    return bool(node and model.outliers and model.outliers.plates == node.plates)


def find_measured_covariates(model: ModelIR, node: Node) -> list[Covariate]:
    """Return a covariate for each other observed node that measures a row latent of `node`."""
    latents, covariates = get_row_latents(model, node), []
    for other_node in model.random_nodes:
        if other_node is not node and other_node.observation and other_node.plates == node.plates:
            centre, values = other_node.dist.get_centre(), other_node.observation.values
            if centre in latents and centre is not node.dist.get_centre():
                error = find_error_column(model, other_node)
                covariates.append(Covariate(format_axis_label(other_node), values, values, centre, error))
    return covariates


def remove_row_scatter(
    model: ModelIR, component: CentreComponent, latents: dict[Expr, Node], covariates: list[Covariate]
) -> CentreComponent:
    """Replace each of `latents` by the covariate that measures it, or else by its prior centre."""
    measurements = {c.true_value: c.values for c in covariates if c.true_value is not None}
    for variable, node in latents.items():
        centre = None if node.dist.is_discrete or node.dist.event_axes else compute_fitted_value(model, node)
        if variable in measurements or centre is None or variable in find_inputs(centre):
            continue
        # The centre of a constant prior such as gamma(1, 1) is uninformative about the rows.
        if centre.literal in (None, 0) or find_inputs(*node.dist.get_arguments()):
            smoothed_component = component.substitute({variable: centre})
            is_smoothed = component.is_smoothed or smoothed_component.centre is not component.centre
            component = replace(smoothed_component, is_smoothed=is_smoothed)
    return component.substitute(measurements)


def find_error_column(model: ModelIR, node: Node) -> Expr | None:
    """Return the unique column that is the scale of `node` or is added to it in quadrature."""
    dist = node.dist
    while isinstance(dist, Truncated | Mixture):
        dist = dist.base if isinstance(dist, Truncated) else dist.components[0]
    if not isinstance(dist, ScalarFamily) or dist.get_bounds()[0].literal != -math.inf:
        return None
    arguments = zip(dist.family.parameters, dist.args, strict=True)
    scales = [argument for name, argument in arguments if name in ("sigma", "scale")]
    subexprs = toposort(scales, lambda expr: expr.op in QUADRATURE_OPS or expr.op is ops.where)
    conditions = {expr.args[0] for expr in subexprs if expr.op is ops.where}
    terms = {expr.args[0] for expr in subexprs if expr.op is ops.square} | set(scales)
    terms |= {arg for expr in subexprs if expr.op in (hypot, ops.where) for arg in expr.args}
    columns = [c.numeric for c in list_row_columns(model, node) if c.numeric in terms - conditions]
    return columns[0] if len(columns) == 1 else None


def list_row_columns(model: ModelIR, node: Node) -> list[Column]:
    return [column for column in model.scope.iter_used_columns() if column.plates == node.plates]


def format_axis_label(node: Node) -> str:
    name = node.label or escape_dollars(node.name)
    return f"{_escape_unpaired_dollar(name)} ({_escape_unpaired_dollar(node.unit)})" if node.unit else name


def _escape_unpaired_dollar(text: str) -> str:
    """Escape an unpaired `$` in `text`, which could otherwise match one in adjacent text."""
    return MATH_DELIMITER.sub(r"\\$", text) if has_unpaired_dollar(text) else text
