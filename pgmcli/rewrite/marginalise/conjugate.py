"""Marginalises conjugate pairs: beta-binomial, gamma-Poisson, gamma-gamma, Dirichlet-categorical."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pgmcli.distributions import Categorical, Dirichlet, Distribution, Multinomial
from pgmcli.distributions.bounded import Beta, Uniform
from pgmcli.distributions.discrete import Bernoulli, Binomial, Poisson
from pgmcli.distributions.positive import Exponential, Gamma
from pgmcli.expr.analysis.affine import compute_affine_moments, find_affine_form
from pgmcli.expr.analysis.dependence import Access, is_same_access, scatter_term
from pgmcli.expr.graph import Expr, find_inputs, iota, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.expr.ops.special import log_rising
from pgmcli.rewrite.factor_graph import Factor, FactorGraph
from pgmcli.rewrite.step import EliminationStep, JointDraws, NotApplicable, reject_discrete_coupling


@dataclass
class ConjugateStep(EliminationStep):
    posterior: Distribution  # conditional on the remaining variables
    mean: Expr
    variance: Expr

    def get_dependencies(self) -> Sequence[Expr]:
        return self.posterior.get_arguments()

    def draw_variables(self, draws: JointDraws) -> None:
        (latent,) = self.variables
        draws.values[latent] = self.posterior.draw_samples(draws.make_draw_context(latent.axes))

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        return compute_affine_moments(expr, self.variables[0], self.mean, self.variance)

    def compute_modes(self) -> Sequence[Expr]:
        dist = self.posterior

        def compute_exponent(shape: Expr) -> Expr:
            return ops.where(shape < 1, math.nan, shape - 1)  # below 1 the density has a pole

        if isinstance(dist, Gamma):
            return [compute_exponent(dist.shape) / dist.rate]
        if isinstance(dist, Beta):
            return [compute_exponent(dist.a) / (compute_exponent(dist.a) + compute_exponent(dist.b))]
        assert isinstance(dist, Dirichlet)
        return [compute_exponent(dist.alpha) / reduce_sum(compute_exponent(dist.alpha), dist.event_axes)]


def integrate_conjugate(graph: FactorGraph, latent: Expr) -> EliminationStep | None:
    node, prior_factor = graph.latents[latent], graph.get_prior_factor(latent)
    dist = node.dist
    if isinstance(dist, Uniform) and (dist.low.literal, dist.high.literal) == (0, 1):
        dist = Beta(1, 1)
    elif isinstance(dist, Exponential):
        dist = Gamma(1, dist.rate)
    if prior_factor is None or node.is_observed or node.ordered_axis or node.chain_axis:
        return None
    if not isinstance(dist, Beta | Gamma | Dirichlet):
        return None
    children = _ConjugateChildren(graph, latent)
    posterior: Distribution
    if isinstance(dist, Beta):
        successes, failures = children.count_trials()
        posterior, family = Beta(dist.a + successes, dist.b + failures), "beta"
        log_numerator = log_rising(dist.a, successes) + log_rising(dist.b, failures)
        log_marginal = log_numerator - log_rising(dist.a + dist.b, successes + failures)
        mean, variance = _compute_beta_moments(dist.a + successes, dist.a + dist.b + successes + failures)
    elif isinstance(dist, Gamma):
        events, exposure = children.count_events()
        shape, rate = dist.shape + events, dist.rate + exposure
        posterior, family = Gamma(shape, rate), "gamma"
        mean, variance = shape / rate, shape / ops.square(rate)
        log_marginal = log_rising(dist.shape, events) - dist.shape * ops.log1p(exposure / dist.rate)
        log_marginal -= events * ops.log(rate)
    else:
        counts = children.count_categories(dist)
        posterior, family = Dirichlet(dist.axis, dist.alpha + counts), "Dirichlet"
        concentration, total_count = reduce_sum(dist.alpha, [dist.axis]), reduce_sum(counts, [dist.axis])
        log_numerator = reduce_sum(log_rising(dist.alpha, counts), [dist.axis])
        log_marginal = log_numerator - log_rising(concentration, total_count)
        mean, variance = _compute_beta_moments(dist.alpha + counts, concentration + total_count)
    marginal = Factor(ops.mask_log_prob(dist.is_valid(), log_marginal), prior_factor.axes)
    graph.eliminate_variables([latent], marginal, *children.base_measures)
    return ConjugateStep((latent,), f"{family}, conjugate to its children", posterior, mean, variance)


def _compute_beta_moments(alpha: Expr, concentration: Expr) -> tuple[Expr, Expr]:
    mean = alpha / concentration
    return mean, mean * (1 - mean) / (concentration + 1)


class _ConjugateChildren:
    """Accumulates the children's sufficient statistics per element of `latent`, and their base measures."""

    def __init__(self, graph: FactorGraph, latent: Expr) -> None:
        self.latent, self.factors = latent, graph.get_child_factors(latent)
        self.base_measures: list[Factor] = []
        for factor in self.factors:
            node = factor.node
            if node is None or node.ordered_axis or (node.observation and node.observation.is_censored):
                raise NotApplicable(f"{factor.display_name} is not conjugate to it")
            reject_discrete_coupling(factor.variables, graph.state_ranges)

    def count_trials(self) -> tuple[Expr, Expr]:
        successes = failures = to_expr(0)
        for factor in self.factors:
            dist = factor.owner.dist
            if not isinstance(dist, Bernoulli | Binomial):
                raise NotApplicable(f"{factor.display_name} is not binomial")
            trial_count = dist.n if isinstance(dist, Binomial) else to_expr(1)
            access = self._match_identity(factor, dist.p, trial_count)
            successes += self._sum_statistic(factor, factor.value, access)
            failures += self._sum_statistic(factor, trial_count - factor.value, access)
            self._add_base_measure(factor, 0.5, -math.log(2) * trial_count)
        return successes, failures

    def count_events(self) -> tuple[Expr, Expr]:
        events = exposure = to_expr(0)
        for factor in self.factors:
            dist, x = factor.owner.dist, factor.value
            if not isinstance(dist, Poisson | Exponential | Gamma):
                raise NotApplicable(f"{factor.display_name} is not Poisson, exponential or gamma")
            shape = dist.shape if isinstance(dist, Gamma) else to_expr(1)
            event_count = x if isinstance(dist, Poisson) else shape
            weight, access = self._match_multiple(factor, dist.rate, event_count)
            child_exposure = weight if isinstance(dist, Poisson) else weight * x
            events += self._sum_statistic(factor, event_count, access)
            exposure += self._sum_statistic(factor, child_exposure, access)
            self._add_base_measure(factor, 1, -child_exposure)
        return events, exposure

    def count_categories(self, prior: Dirichlet) -> Expr:
        counts = to_expr(0)
        for factor in self.factors:
            dist, x = factor.owner.dist, factor.value
            if not isinstance(dist, Categorical | Multinomial) or dist.p is None:
                raise NotApplicable(f"{factor.display_name} is not categorical or multinomial")
            access = self._match_identity(factor, dist.p, x)
            indices, identity = {dist.axis: access[prior.axis]}, {dist.axis: iota(dist.axis)}
            if dist.axis.size != prior.axis.size or not is_same_access(indices, identity):
                raise NotApplicable(f"{factor.display_name} does not index its elements in order")
            included_x = ops.where(factor.included_mask, x, 0)
            if isinstance(dist, Categorical):
                counts += self._sum_statistic(factor, to_expr(1), access | {prior.axis: included_x})
                total_count = to_expr(1)
            else:
                counts += scatter_term(included_x, (*factor.axes, dist.axis), access)
                total_count = dist.n
            self._add_base_measure(factor, 1 / prior.axis.size, -math.log(prior.axis.size) * total_count)
        return counts

    def _match_multiple(self, factor: Factor, argument: Expr, *other_args: Expr) -> tuple[Expr, Access]:
        form = find_affine_form(argument, [self.latent])
        is_separate = self.latent not in find_inputs(*other_args)
        if form and len(form.weights) == 1 and form.offset.literal == 0 and is_separate:
            ((term, weight),) = form.weights.items()
            if not term.reduced_axes:
                return weight, term.access
        raise NotApplicable(f"the argument of {factor.display_name} is not a multiple of it")

    def _match_identity(self, factor: Factor, argument: Expr, *other_args: Expr) -> Access:
        weight, access = self._match_multiple(factor, argument, *other_args)
        if weight.literal != 1:
            raise NotApplicable(f"it is not itself the probability of {factor.display_name}")
        return access

    def _sum_statistic(self, factor: Factor, statistic: Expr, access: Access) -> Expr:
        return scatter_term(ops.where(factor.included_mask, statistic, 0), factor.axes, access)

    def _add_base_measure(self, factor: Factor, latent_value: float, log_kernel: Expr) -> None:
        """Record the base measure of `factor`: its log density at `latent_value`, minus `log_kernel`."""
        (log_density,) = substitute([factor.log_density], {self.latent: to_expr(latent_value)})
        log_density -= ops.where(factor.included_mask, log_kernel, 0)
        self.base_measures.append(Factor(log_density, factor.axes))
