"""Represents normal factors as terms with elementwise independent, zero-mean normal residuals."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from pgmcli.distributions import Categorical, Distribution, Mixture, MvNormal
from pgmcli.distributions.real import Flat, Normal
from pgmcli.expr.autodiff import split_factors
from pgmcli.expr.graph import Axes, Axis, Expr, count_elements, drop_axes, find_inputs, make_input, to_expr
from pgmcli.expr.linalg.decompositions import factorise_ldl
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import restrict, select_item
from pgmcli.expr.ops.special import log_normal_cdf
from pgmcli.model import Node
from pgmcli.model.nodes import EMPTY_MASK
from pgmcli.rewrite.factor_graph import Factor, FactorGraph, depends_on
from pgmcli.rewrite.step import NotApplicable, reject_discrete_coupling

MAX_UNROLLED_COMPONENTS = 6  # the maximum length of an unrolled vector


@dataclass(frozen=True, eq=False)
class ResidualTerm:
    residual: Expr
    variance: Expr
    axes: Axes
    is_normalised: bool = True  # if False, the term is only the exponent
    upper_limit_mask: Expr = EMPTY_MASK  # elements where `residual` is only an upper bound
    lower_limit_mask: Expr = EMPTY_MASK

    @property
    def is_censored(self) -> bool:
        return self.upper_limit_mask is not EMPTY_MASK or self.lower_limit_mask is not EMPTY_MASK

    @property
    def log_normaliser(self) -> Expr:
        return -0.5 * ops.log(self.variance) - 0.5 * math.log(math.tau)

    def to_factor(self) -> Factor:
        shared_variance, row_variance = split_factors(self.variance, self.axes)
        log_density = -0.5 * ((1 / shared_variance) * (ops.square(self.residual) / row_variance))
        log_density = log_density + self.log_normaliser if self.is_normalised else log_density
        z_score = self.residual / ops.sqrt(self.variance)
        for limit_mask, sign in ((self.upper_limit_mask, 1), (self.lower_limit_mask, -1)):
            log_density = ops.where(limit_mask, log_normal_cdf(sign * z_score), log_density)
        return Factor(log_density, self.axes, gaussian_form=self)

    def unroll_axes(self, axes: Axes) -> list[ResidualTerm]:
        """Return one term for each element of the short `axes`."""
        fields = (self.residual, self.variance, self.upper_limit_mask, self.lower_limit_mask)
        terms, remaining_axes = [], drop_axes(self.axes, axes)
        for index in iterate_indices(axes):
            residual, variance, *masks = (restrict(expr, index) for expr in fields)
            terms.append(ResidualTerm(residual, variance, remaining_axes, self.is_normalised, *masks))
        return terms


def iterate_indices(axes: Axes) -> Iterator[dict[Axis, int]]:
    for index in itertools.product(*(range(axis.size) for axis in axes)):
        yield dict(zip(axes, index, strict=True))


def is_unrollable(axes: Axes) -> bool:
    return all(axis.static for axis in axes) and count_elements(axes) <= MAX_UNROLLED_COMPONENTS


def is_normal_mixture(dist: Distribution) -> TypeGuard[Mixture]:
    return isinstance(dist, Mixture) and all(isinstance(component, Normal) for component in dist.components)


@dataclass
class GaussianSplit:
    """Factors split into residual terms and the rest. It mutates no graph, so a rewrite can abort."""

    terms: list[ResidualTerm] = field(default_factory=list)
    other_factors: list[Factor] = field(default_factory=list)
    indicators: list[Node] = field(default_factory=list)  # the implicit discrete nodes of mixtures

    def add_factor(self, factor: Factor) -> None:
        node = factor.node
        if isinstance(factor.gaussian_form, ResidualTerm):
            self.terms.append(factor.gaussian_form)
        elif node is None or node.ordered_axis:
            raise NotApplicable(f"{factor.display_name} is not normal in it")
        elif isinstance(dist := node.dist, Normal):
            self._add_normal(factor, dist)
        elif is_normal_mixture(dist):
            self._add_mixture(factor, dist)
        elif isinstance(dist, MvNormal) and is_unrollable(dist.event_axes) and not factor.marginalises_hidden:
            self._add_mvnormal(factor, dist)
        elif not isinstance(dist, Flat):
            raise NotApplicable(f"{factor.display_name} is not normal")

    def add_normaliser(self, term: ResidualTerm) -> ResidualTerm:
        if not term.is_normalised:
            self.other_factors.append(Factor(-term.log_normaliser, term.axes))
        return replace(term, is_normalised=True)

    def strip_normaliser(self, term: ResidualTerm) -> ResidualTerm:
        if term.is_normalised:
            self.other_factors.append(Factor(term.log_normaliser, term.axes))
        return replace(term, is_normalised=False)

    def require_uncoupled(self, graph: FactorGraph, terms: Sequence[ResidualTerm]) -> None:
        variables = find_inputs(*(expr for term in terms for expr in (term.residual, term.variance)))
        indicators = (node.variable for node in self.indicators if node.variable is not None)
        reject_discrete_coupling(variables, {*graph.state_ranges, *indicators})

    def to_factors(self, eliminated_variables: Sequence[Expr]) -> list[Factor]:
        if depends_on(eliminated_variables, *(factor.log_density for factor in self.other_factors)):
            raise NotApplicable("a scale or weight depends on it")
        return [*self.other_factors, *(term.to_factor() for term in self.terms)]

    def _add_normal(self, factor: Factor, dist: Normal) -> None:
        node, included_mask, mu, sigma = factor.owner, factor.included_mask, dist.mu, dist.sigma
        self.other_factors += factor.build_constraints(list_conditions(dist))
        shared_scale, row_scale = split_factors(sigma, node.axes)
        term = ResidualTerm(factor.value - mu, ops.square(shared_scale) * ops.square(row_scale), node.axes)
        if node.observation and factor.marginalises_hidden:
            upper_mask, lower_mask = node.observation.upper_limit_mask, node.observation.lower_limit_mask
            term = replace(term, upper_limit_mask=upper_mask, lower_limit_mask=lower_mask)
        if included_mask.literal != 1:
            # Excluded elements get a residual of 0, whose log density is then subtracted.
            variance = ops.square(shared_scale) * ops.where(included_mask, ops.square(row_scale), 1)
            term = replace(term, residual=ops.where(included_mask, term.residual, 0), variance=variance)
            correction = ops.where(included_mask, 0, 0.5 * ops.log(math.tau * ops.square(shared_scale)))
            self.other_factors.append(Factor(correction, node.axes))
        self.terms.append(term)

    def _add_mixture(self, factor: Factor, dist: Mixture) -> None:
        node = factor.owner
        indicator, axis = make_input(node.name, node.axes), Axis("component", len(dist.weights), static=True)
        prior = Categorical(axis, p=to_expr(1 / axis.size))
        indicator_node = Node(node.name, node.location, "random", node.plates, (), None, prior, indicator)
        self.indicators.append(indicator_node)
        log_weight = ops.log(select_item(indicator, dist.weights))
        log_weight = ops.where(factor.included_mask, log_weight, -math.log(axis.size))
        self.other_factors.append(Factor(log_weight, node.axes))
        arguments = [component.get_arguments() for component in dist.components]
        mu, sigma = (select_item(indicator, [pair[i] for pair in arguments]) for i in (0, 1))
        self.other_factors += factor.build_constraints(list_conditions(dist))
        self._add_normal(factor, Normal(mu, sigma))

    def _add_mvnormal(self, factor: Factor, dist: MvNormal) -> None:
        matrix = dist.precision if dist.cov is None else dist.cov
        assert matrix is not None
        if factor.included_mask.literal != 1:
            raise NotApplicable(f"{factor.display_name} has elements that are excluded from the density")
        lower, diagonal = factorise_ldl(matrix, dist.axis, dist.column_axis)
        conditions = [*list_conditions(dist), *(pivot > 0 for pivot in diagonal)]
        self.other_factors += factor.build_constraints(conditions)
        deviations = [restrict(factor.value - dist.mu, index) for index in iterate_indices(dist.event_axes)]
        residuals: list[Expr] = []
        for i, (deviation, pivot) in enumerate(zip(deviations, diagonal, strict=True)):
            if dist.cov is None:
                later_terms = (lower[j][i] * deviations[j] for j in range(i + 1, len(deviations)))
                residuals.append(deviation + ops.add_all(later_terms))
            else:
                residuals.append(deviation - ops.add_all(lower[i][j] * residuals[j] for j in range(i)))
            variance = 1 / pivot if dist.cov is None else pivot
            self.terms.append(ResidualTerm(residuals[-1], variance, factor.axes))


def list_conditions(dist: Distribution) -> list[Expr]:
    """Return the requirements of `dist` that can fail. A non-finite `mu` gives NaN without a check."""
    requirements = (requirement for requirement in dist.get_requirements() if not requirement.is_local)
    conditions = (requirement.condition for requirement in requirements if requirement.argument != "mu")
    return [conjunct for conjunct in ops.split_conjuncts(ops.and_all(conditions)) if conjunct.is_variable]
