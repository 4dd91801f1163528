"""Compare the prior and the posterior of each primary parameter."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from pgmcli.expr.graph import Array, ArrayOp, Expr, count_elements, find_inputs, toposort
from pgmcli.infer.posterior import Posterior
from pgmcli.infer.summary import get_reported_draws
from pgmcli.model import ModelIR, Node
from pgmcli.report.figures.common.panel_grid import make_step_outline
from pgmcli.report.html.chart import Chart, format_line_path, make_scale
from pgmcli.report.text.estimates import typeset_element
from pgmcli.report.text.mathtext import TextLine
from pgmcli.rewrite.reparameterise.unobserved import gather_unobserved
from pgmcli.rewrite.step import JointDraws
from pgmcli.target.draws import NodeDraws
from pgmcli.target.reported import ReportedNode

MAX_PANELS, BIN_COUNT = 24, 30
MAX_DRAWS, MIN_DRAWS, MAX_COST = 8000, 400, 4_000_000
MAX_WIDTH_RATIO = 4  # the axis covers the prior if its width is at most this multiple of the posterior's


class PriorUnavailable(Exception):
    """The prior cannot be sampled; the message gives the reason."""


@dataclass(frozen=True)
class PriorComparison:
    symbol: TextLine
    chart: Chart
    note: str


def compare_priors(model: ModelIR, posterior: Posterior) -> list[PriorComparison]:
    comparisons = (item for variable in posterior.primary for item in _compare_elements(model, variable))
    return list(islice(comparisons, MAX_PANELS))


def sample_prior(model: ModelIR, variable: NodeDraws, rng: np.random.Generator) -> Array:
    """Return prior draws of `variable`, with shape `[draw, element]`, by ancestral sampling."""
    expr, axes = ReportedNode(model.nodes[variable.name], variable.is_discrete, variable.flat_indices).output
    required, ancestors = set(find_inputs(expr)), list[Node]()
    for node in reversed(model.latent_nodes):
        if node.variable in required:
            ancestors.insert(0, node)
            required.update(find_inputs(*_list_arguments(node.cycle or [node])))
    factors = (term.log_weight for term in model.extra_terms if term.name in model.spec.factors)
    if any(node.is_field_member for node in ancestors) or not required.isdisjoint(find_inputs(*factors)):
        raise PriorUnavailable(f"The prior of {variable.name} involves factors, so it is not drawn.")
    if improper_names := [node.name for node in ancestors if not node.dist.is_proper]:
        raise PriorUnavailable(f"The prior of {improper_names[0]} is improper, so it is not drawn.")
    subexprs = toposort([expr, *_list_arguments(ancestors)], lambda subexpr: subexpr.is_variable)
    exprs = (subexpr for subexpr in subexprs if subexpr.is_variable)
    cost = sum(p.op.estimate_cost(p) if isinstance(p.op, ArrayOp) else count_elements(p.axes) for p in exprs)
    cost += sum(node.size * count_elements(node.dist.event_axes) for node in ancestors)
    draw_count = min(MAX_DRAWS, int(MAX_COST / (1 + cost)))
    if draw_count < MIN_DRAWS:
        reason = f"the cost limit allows {draw_count} draws, and {MIN_DRAWS} are required"
        raise PriorUnavailable(f"The prior of {variable.name} is not drawn: {reason}.")
    draws = JointDraws({}, draw_count, rng)
    for node in ancestors:
        assert node.variable is not None
        draws.values[node.variable] = gather_unobserved(node).draw_values(draws)
    (values,) = draws.evaluator([expr], draws.values)
    return draws.broadcast_array(values, expr.axes, axes).reshape(draw_count, -1)


def _list_arguments(nodes: Iterable[Node]) -> list[Expr]:
    return [argument for node in nodes for argument in node.dist.get_arguments()]


def _compare_elements(model: ModelIR, variable: NodeDraws) -> Iterator[PriorComparison]:
    if not variable.draws.size:
        return
    draws = (variable.draws if variable.states else get_reported_draws(variable)).reshape(-1, variable.size)
    try:
        prior_draws, note = sample_prior(model, variable, np.random.default_rng(0)), ""
    except PriorUnavailable as error:
        prior_draws, note = np.empty((0, variable.size)), str(error)
    if variable.is_circular:
        prior_draws = prior_draws - math.tau * np.round((prior_draws - np.median(draws, axis=0)) / math.tau)
    for name, prior, posterior in zip(variable.list_element_names(), prior_draws.T, draws.T, strict=True):
        prior, posterior = prior[~np.isnan(prior)], posterior[np.isfinite(posterior)]
        if not len(posterior) or (not variable.is_discrete and posterior.min() == posterior.max()):
            continue
        has_ratio = len(prior) and not variable.states
        ratio = _compute_interval_width(prior) / _compute_interval_width(posterior) if has_ratio else math.nan
        chart = _make_histogram_chart(variable, prior, posterior, covers_prior=not ratio > MAX_WIDTH_RATIO)
        yield PriorComparison(typeset_element(variable, name), chart, note or _format_width_ratio(ratio))


def _compute_interval_width(draws: Array) -> np.float64:
    return np.ptp(np.quantile(draws, [0.16, 0.84]))


def _format_width_ratio(ratio: float) -> str:
    if not 0 < ratio < math.inf:
        return ""
    if ratio < 1.2:
        return "About as wide as the prior." if ratio > 1 / 1.2 else "Wider than the prior."
    return f"The prior is {float(f'{ratio:.2g}'):,g} times as wide."


def _make_histogram_chart(variable: NodeDraws, prior: Array, posterior: Array, covers_prior: bool) -> Chart:
    scale = make_scale(np.concatenate([prior, posterior]) if covers_prior else posterior, variable.states)
    samples = {"posterior": posterior, "prior": prior} if len(prior) else {"posterior": posterior}
    bins = scale.value_count or BIN_COUNT
    histograms = [np.histogram(scale.to_fractions(x), bins, (0, 1))[0] / len(x) for x in samples.values()]
    y_max = 1.08 * max(histogram.max() for histogram in histograms)
    paths = (format_line_path(*make_step_outline(histogram / y_max)) for histogram in histograms)
    return Chart(scale, None, list(zip(samples, paths, strict=True)))
