"""Computes the expected detection probability over one row's variables, in closed form if possible."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

from pgmcli.distributions import Distribution, Mixture, Univariate
from pgmcli.distributions.combinators import strip_truncation
from pgmcli.distributions.real import Normal, SymmetricFamily
from pgmcli.expr.analysis.breakpoints import find_breakpoints, find_linear_coefficients, find_step_points
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, find_inputs, iota, make_data, merge_axes, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import equal, floor, log, mask_log_prob, maximum, minimum, where
from pgmcli.expr.ops.indexing import logsumexp, stack
from pgmcli.expr.ops.special import LOG_SQRT_2PI, log_normal_cdf, normal_cdf
from pgmcli.expr.ops.transcendental import hypot
from pgmcli.expr.quadrature import build_double_exponential
from pgmcli.frontend.declarations.nodes import find_finite_support

SMALL_STATE_COUNT, MAX_ENUMERATED_STATES = 8, 256  # limits before and after breakpoint search
BASE_POINT_COUNT = 48  # quadrature points per interval at order 1
LOG_UNDERFLOW = -700
Distributions = dict[Expr, Distribution]


def build_log_probability(probability: Expr) -> Expr:
    return log_normal_cdf(probability.args[0]) if probability.op is normal_cdf else log(probability)


@dataclass
class ExpectationBuilder:
    order: int
    is_approximate: bool = False  # set once a quadrature rule has been used

    def build_log_expectation(self, log_terms: Sequence[Expr], dists: Mapping[Expr, Distribution]) -> Expr:
        """Return log E[exp(sum(`log_terms`))]. `dists` has each variable's distribution, parents first."""
        terms, remaining_dists = list(log_terms), dict(dists)
        while remaining_dists := _collapse_normal_chains(_select_ancestors(terms, remaining_dists), terms):
            x, dist = remaining_dists.popitem()
            dependent_terms = [term for term in terms if x in find_inputs(term)]
            terms = [term for term in terms if term not in dependent_terms]
            is_valid = _build_validity_condition(dist, remaining_dists)
            log_integral = self._integrate_variable(ops.add_all(dependent_terms), x, dist)
            terms.append(mask_log_prob(is_valid, log_integral))
        return ops.add_all(terms)

    def _integrate_variable(self, term: Expr, x: Expr, dist: Distribution) -> Expr:
        if isinstance(dist, Mixture):
            components = zip(dist.weights, dist.components, strict=True)
            log_terms = (log(w) + self._integrate_variable(term, x, component) for w, component in components)
            return reduce(ops.logaddexp, log_terms)
        if isinstance(dist, Normal) and (closed_form := _integrate_probit(term, x, dist)) is not None:
            return closed_form
        support = find_finite_support(dist) if dist.is_discrete else None
        state_count = support[1] - support[0] + 1 if support else math.inf
        is_large = state_count > SMALL_STATE_COUNT
        if isinstance(dist, Univariate) and is_large and (steps := find_step_points(term, x)) is not None:
            return _integrate_piecewise(term, x, dist, steps)
        if support and (state_count <= MAX_ENUMERATED_STATES or not isinstance(dist, Univariate)):
            return _sum_over_states(term, x, dist, to_expr(support[0]), int(state_count))
        self.is_approximate = True
        if dist.is_discrete:
            state_count, centre = BASE_POINT_COUNT * self.order, dist.get_centre()
            low = dist.get_bounds()[0]
            start = low if centre is None else maximum(low, floor(centre) - state_count // 2)
            return _sum_over_states(term, x, dist, start, state_count)
        return self._integrate_by_quadrature(term, x, dist)

    def _integrate_by_quadrature(self, term: Expr, x: Expr, dist: Distribution) -> Expr:
        (breakpoints, steep_points), log2_order = find_breakpoints(term, x), math.log2(self.order)
        if isinstance(dist, Normal) and not breakpoints and self.order <= 4:
            # For a smooth integrand the trapezium rule converges geometrically (Trefethen and Weideman 2014).
            axis = Axis("abscissa", BASE_POINT_COUNT * self.order)
            z, step = np.linspace(-7 - log2_order, 7 + log2_order, axis.size, retstep=True)
            log_weights = make_data(math.log(step) - 0.5 * z**2 - LOG_SQRT_2PI, [axis])
            return _build_log_sum(term, x, dist.mu + dist.sigma * make_data(z, [axis]), log_weights, [axis])
        (low, high), centre = dist.get_bounds(), dist.get_centre()
        splits = _sort_breakpoints([*breakpoints, *steep_points, to_expr(0) if centre is None else centre])
        edges = [low, *(minimum(maximum(point, low), high) for point in splits), high]
        interval_axis = Axis("piece", len(edges) - 1)
        starts, ends = stack(edges[:-1], interval_axis), stack(edges[1:], interval_axis)
        scale, point_count = _estimate_tail_scale(dist), BASE_POINT_COUNT * self.order
        max_offset = 20 + 8 * log2_order
        points, weights, axis = build_double_exponential(starts, ends, scale, point_count, max_offset)
        log_weights = mask_log_prob(weights > 0, log(weights) + dist.log_density(points))
        return _build_log_sum(term, x, points, log_weights, [interval_axis, axis])


def _select_ancestors(terms: Sequence[Expr], dists: Mapping[Expr, Distribution]) -> Distributions:
    ancestors = set(find_inputs(*terms))
    for x in reversed(list(dists)):
        if x in ancestors:
            ancestors.update(find_inputs(*dists[x].get_arguments()))
    return {x: dist for x, dist in dists.items() if x in ancestors}


def _collapse_normal_chains(dists: Distributions, terms: Sequence[Expr]) -> Distributions:
    """Marginalise each normal variable whose only use is in the affine mean of one normal child."""
    term_variables = set(find_inputs(*terms))
    for x, dist in reversed(dists.items()):
        children = [y for y, other_dist in dists.items() if x in find_inputs(*other_dist.get_arguments())]
        if x in term_variables or len(children) != 1:
            continue
        child = dists[children[0]]
        if not isinstance(dist, Normal) or not isinstance(child, Normal) or x in find_inputs(child.sigma):
            continue
        is_valid = all(_build_validity_condition(normal, dists).literal == 1 for normal in (dist, child))
        if is_valid and (coefficients := find_linear_coefficients(child.mu, x)):
            intercept, slope = coefficients
            marginal = Normal(intercept + slope * dist.mu, hypot(child.sigma, slope * dist.sigma))
            remaining_dists = {y: dists[y] for y in dists if y is not x}
            return _collapse_normal_chains(remaining_dists | {children[0]: marginal}, terms)
    return dists


def _build_validity_condition(dist: Distribution, variables: Mapping[Expr, Distribution]) -> Expr:
    """Return the requirements of `dist` that some values of `variables` may violate (zero density)."""

    def is_unproven(conjunct: Expr) -> bool:
        if conjunct.op is ops.less:
            low, high = conjunct.args
            if high.literal == math.inf or (low.literal == 0 and high.op in (hypot, ops.exp)):
                return False
        return any(x in variables for x in find_inputs(conjunct))

    return ops.and_all(filter(is_unproven, ops.split_conjuncts(dist.is_valid())))


def _integrate_probit(term: Expr, x: Expr, dist: Normal) -> Expr | None:
    """Return the closed form of a threshold on, or normal CDF of, the normal variable `x`, or None."""
    if term.op is log_normal_cdf and (coefficients := find_linear_coefficients(term.args[0], x)):
        intercept, slope = coefficients
        return log_normal_cdf((intercept + slope * dist.mu) / hypot(1, slope * dist.sigma))
    if term.op is log and term.args[0].op in (ops.less, ops.less_equal):
        left, right = term.args[0].args
        if coefficients := find_linear_coefficients(right - left, x):
            intercept, slope = coefficients
            if slope.is_fixed and evaluate_fixed(slope).all():
                return log_normal_cdf((intercept + slope * dist.mu) / (abs(slope) * dist.sigma))
    return None


def _integrate_piecewise(term: Expr, x: Expr, dist: Univariate, breakpoints: Sequence[Expr]) -> Expr:
    if dist.is_discrete:  # the integer nearest to each breakpoint gets its own interval
        breakpoints = [floor(point + 0.5) + offset for point in breakpoints for offset in (-0.5, 0.5)]
    edges = [to_expr(-math.inf), *_sort_breakpoints(breakpoints or [to_expr(0.5)]), to_expr(math.inf)]
    log_terms = []
    for low, high in pairwise(edges):
        if low is edges[0]:
            interior = high - (1 + abs(high))
        else:
            interior = low + (1 + abs(low)) if high is edges[-1] else 0.5 * (low + high)
        (value,) = substitute([term], {x: floor(interior + 0.5) if dist.is_discrete else interior})
        log_mass = dist.log_mass(low, high)
        if not value.is_fixed or np.any(evaluate_fixed(value) != -math.inf):
            log_terms.append(mask_log_prob((low < high) & ~equal(log_mass, -math.inf), value + log_mass))
    return reduce(ops.logaddexp, log_terms, to_expr(-math.inf))


def _sort_breakpoints(breakpoints: Sequence[Expr]) -> list[Expr]:
    """Sort `breakpoints` element-wise, replacing non-finite ones with a harmless extra split at 0.5."""
    finite_points = [where(ops.is_finite(point), point, 0.5) for point in breakpoints]
    fixed_points, sorted_points = [point for point in finite_points if point.is_fixed], []
    if fixed_points:
        axes = merge_axes(*(point.axes for point in fixed_points))
        values = [evaluate_fixed(point, axes) for point in fixed_points]
        sorted_values = np.sort(values, axis=0) if axes else np.unique(values)
        sorted_points = [make_data(point_values, axes) for point_values in sorted_values]
    for point in (point for point in finite_points if not point.is_fixed):
        lows, highs = [to_expr(-math.inf), *sorted_points], [*sorted_points, to_expr(math.inf)]
        sorted_points = [minimum(maximum(point, low), high) for low, high in zip(lows, highs, strict=True)]
    return sorted_points


def _sum_over_states(term: Expr, x: Expr, dist: Distribution, start: Expr, state_count: int) -> Expr:
    axis = Axis("state", state_count)
    states = start + iota(axis)
    return _build_log_sum(term, x, states, dist.log_density(states), [axis])


def _build_log_sum(term: Expr, x: Expr, points: Expr, log_weights: Expr, axes: Sequence[Axis]) -> Expr:
    log_terms = log_weights + substitute([term], {x: points})[0]
    # The integrand may be NaN at points whose weight underflows.
    is_kept = equal(log_terms, log_terms) | (log_weights > LOG_UNDERFLOW)
    return logsumexp(mask_log_prob(is_kept, log_terms), axes)


def _estimate_tail_scale(dist: Distribution) -> Expr:
    """Return a rough length scale for the decay of the tails of `dist`."""
    base_dist = strip_truncation(dist)
    if isinstance(base_dist, SymmetricFamily):
        return base_dist.scale_parameter
    centre = base_dist.get_centre()
    return to_expr(1) if centre is None else where((centre > 0) & (centre < math.inf), centre, 1)
