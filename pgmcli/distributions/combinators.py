"""Distributions composed of other distributions: truncations, mixtures and element-wise switches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from pgmcli.distributions.base import (
    DataclassDistribution,
    Distribution,
    DrawContext,
    Requirement,
    Univariate,
    require_unit_sum,
)
from pgmcli.distributions.real import Flat
from pgmcli.distributions.scalar import ScalarFamily
from pgmcli.distributions.truncated_sampling import draw_truncated
from pgmcli.distributions.vector import Categorical, Dirichlet, draw_categories
from pgmcli.expr.graph import Array, Axes, Expr, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.arithmetic import and_all, exp, floor, log, mask_log_prob, maximum, minimum, where
from pgmcli.expr.ops.indexing import logsumexp, rename_axis


@dataclass(frozen=True, eq=False)
class Truncated(DataclassDistribution, Univariate):
    """`base` truncated to the closed interval `[lower, upper]`, and renormalised unless it is improper."""

    base: Univariate
    lower: Expr
    upper: Expr

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @property
    def is_proper(self) -> bool:
        return self.base.is_proper

    def get_requirements(self) -> list[Requirement]:
        lower, upper = self.lower, self.upper
        name, value = ("upper", upper) if lower.literal == -math.inf else ("lower", lower)
        is_ordered, relation = (lower <= upper, "<=") if self.is_discrete else (lower < upper, "<")
        requirements = [Requirement(name, value, is_ordered, f"must satisfy `lower` {relation} `upper`")]
        if self.base.is_circular:
            for bound_name, bound in (("lower", lower), ("upper", upper)):
                is_angle = (abs(bound) <= math.pi) | ~ops.is_finite(bound)
                requirements.append(Requirement(bound_name, bound, is_angle, "must be between -pi and pi"))
        has_mass = (self._compute_log_normaliser() > -math.inf) | ~self.base.is_valid()
        requirement = Requirement(name, value, has_mass, "must leave an interval of non-zero probability")
        return [*self.base.get_requirements(), *requirements, requirement]

    def get_bounds(self) -> tuple[Expr, Expr]:
        low, high = self._clip_interval(*self.base.get_bounds())
        return (-floor(-low), floor(high)) if self.is_discrete else (low, high)

    def is_in_support(self, x: Expr) -> Expr:
        return self.base.is_in_support(x) & self._is_within_limits(x)

    def log_density(self, x: Expr) -> Expr:
        is_in_support = self._is_within_limits(x)
        return mask_log_prob(is_in_support, self.base.log_density(x) - self._compute_log_normaliser())

    def log_mass(self, low: Expr, high: Expr) -> Expr:
        return self.base.log_mass(*self._clip_interval(low, high)) - self._compute_log_normaliser()

    def draw_samples(self, context: DrawContext) -> Array:
        base, low, high = self.base, self.lower, self.upper
        while isinstance(base, Truncated):
            low, high = base._clip_interval(low, high)
            base = base.base
        if isinstance(base, Flat):
            return np.where(context.evaluate(low < high), base.draw_truncated(low, high, context), math.nan)
        return draw_truncated(base, low, high, self.is_valid(), context)

    def get_centre(self) -> Expr | None:
        return self.base.get_centre()

    def _is_within_limits(self, x: Expr) -> Expr:
        low, high = self.get_bounds() if self.base.is_circular else (self.lower, self.upper)
        return and_all([*[low <= x] * (low.literal != -math.inf), *[x <= high] * (high.literal != math.inf)])

    def _clip_interval(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        return maximum(low, self.lower), minimum(high, self.upper)

    def _compute_log_normaliser(self) -> Expr:
        return self.base.log_mass(self.lower, self.upper) if self.is_proper else to_expr(0)


def strip_truncation(dist: Distribution) -> Distribution:
    return dist.base if isinstance(dist, Truncated) else dist


@dataclass(frozen=True, eq=False)
class Mixture(Univariate):
    weights: Sequence[Expr]
    components: Sequence[Univariate]

    @property
    def is_discrete(self) -> bool:
        return self.components[0].is_discrete

    @property
    def is_circular(self) -> bool:
        return all(component.is_circular for component in self.components)

    def get_arguments(self) -> tuple[Expr, ...]:
        return *self.weights, *(arg for component in self.components for arg in component.get_arguments())

    def map_arguments(self, transform: Callable[[Expr], Expr]) -> Self:
        components = tuple(component.map_arguments(transform) for component in self.components)
        return replace(self, weights=tuple(map(transform, self.weights)), components=components)

    def get_requirements(self) -> list[Requirement]:
        requirements = [Requirement("weights", x, x >= 0, "must be non-negative") for x in self.weights]
        requirements.append(require_unit_sum("weights", ops.add_all(self.weights)))
        for number, component in enumerate(self.components, 1):
            for requirement in component.get_requirements():
                argument = f"{number}.{requirement.argument}"
                requirements.append(replace(requirement, argument=argument, is_local=True))
        return requirements

    def get_bounds(self) -> tuple[Expr, Expr]:
        lows, highs = zip(*(component.get_bounds() for component in self.components), strict=True)
        return _combine_bounds(minimum, lows, -math.inf), _combine_bounds(maximum, highs, math.inf)

    def is_in_support(self, x: Expr) -> Expr:
        return reduce(ops.logical_or, (component.is_in_support(x) for component in self.components))

    def log_density(self, x: Expr) -> Expr:
        return self._mix_components(lambda component: component.log_density(x))

    def log_mass(self, low: Expr, high: Expr) -> Expr:
        return self._mix_components(lambda component: component.log_mass(low, high))

    def draw_samples(self, context: DrawContext) -> Array:
        component_indices = draw_categories(np.stack(context.evaluate_all(self.weights), -1), context.rng)
        valid_mask, draws = context.evaluate(self.is_valid()) != 0, np.full(context.shape, math.nan)
        for index, component in enumerate(self.components):
            np.copyto(draws, component.draw_samples(context), where=valid_mask & (component_indices == index))
        return draws

    def get_centre(self) -> Expr | None:
        return self.components[0].get_centre()

    def _mix_components(self, get_log_value: Callable[[Univariate], Expr]) -> Expr:
        pairs = zip(self.weights, self.components, strict=True)
        terms = (log(weight) + mask_log_prob(dist.is_valid(), get_log_value(dist)) for weight, dist in pairs)
        return reduce(ops.logaddexp, terms)


def _combine_bounds(combine: Callable[[Expr, Expr], Expr], bounds: Sequence[Expr], infinity: float) -> Expr:
    is_unbounded = any(bound.literal == infinity for bound in bounds)
    return to_expr(infinity) if is_unbounded else reduce(combine, bounds)


def make_switch(condition: Expr, a: Distribution, b: Distribution) -> Distribution:
    """Return `a` where the fixed `condition` is true, else `b`, preserving a family that they share."""
    if isinstance(a, ScalarFamily) and isinstance(b, ScalarFamily) and a.family is b.family:
        return a.family(*(where(condition, x, y) for x, y in zip(a.args, b.args, strict=True)))
    if isinstance(a, Categorical) and isinstance(b, Categorical):
        if a.logit is not None and b.logit is not None:
            return Categorical(b.axis, logit=where(condition, rename_axis(a.logit, a.axis, b.axis), b.logit))
        a_probabilities = rename_axis(_get_probabilities(a), a.axis, b.axis)
        return Categorical(b.axis, p=where(condition, a_probabilities, _get_probabilities(b)))
    if isinstance(a, Dirichlet) and isinstance(b, Dirichlet):
        return replace(b, alpha=where(condition, a.alpha, b.alpha))
    if isinstance(a, Truncated) and isinstance(b, Truncated) and a.is_proper and b.is_proper:
        base = make_switch(condition, a.base, b.base)
        assert isinstance(base, Univariate)
        return Truncated(base, where(condition, a.lower, b.lower), where(condition, a.upper, b.upper))
    is_univariate = isinstance(a, Univariate) and isinstance(b, Univariate)
    return (UnivariateSwitch if is_univariate else Switch)(condition, a, b)


def _get_probabilities(dist: Categorical) -> Expr:
    (weights,) = dist.get_arguments()
    return exp(weights - logsumexp(weights, [dist.axis])) if dist.p is None else weights


@dataclass(frozen=True, eq=False)
class Switch(DataclassDistribution):
    condition: Expr
    a: Distribution
    b: Distribution

    @property
    def event_axes(self) -> Axes:
        return self.b.event_axes

    @property
    def is_discrete(self) -> bool:
        return self.b.is_discrete

    @property
    def is_proper(self) -> bool:
        return self.a.is_proper and self.b.is_proper

    @property
    def is_circular(self) -> bool:
        return self.a.is_circular and self.b.is_circular

    def get_requirements(self) -> list[Requirement]:
        requirements = []
        for dist, is_unused in ((self.a, ~self.condition), (self.b, self.condition)):
            for requirement in dist.get_requirements():
                conjuncts = (where(is_unused, 1, x) for x in ops.split_conjuncts(requirement.condition))
                requirements.append(replace(requirement, condition=and_all(conjuncts)))
        return requirements

    def get_bounds(self) -> tuple[Expr, Expr]:
        (a_low, a_high), (b_low, b_high) = self.a.get_bounds(), self.b.get_bounds()
        return where(self.condition, a_low, b_low), where(self.condition, a_high, b_high)

    def is_in_support(self, x: Expr) -> Expr:
        return where(self.condition, self.a.is_in_support(x), self.b.is_in_support(x))

    def log_density(self, x: Expr) -> Expr:
        return where(self.condition, self.a.log_density(x), self.b.log_density(x))

    def draw_samples(self, context: DrawContext) -> Array:
        condition_mask = context.evaluate(self.condition) != 0
        if condition_mask.all() or not condition_mask.any():
            return (self.a if condition_mask.any() else self.b).draw_samples(context)
        return np.where(condition_mask, self.a.draw_samples(context), self.b.draw_samples(context))

    def get_centre(self) -> Expr | None:
        a, b = self.a.get_centre(), self.b.get_centre()
        return None if a is None or b is None else where(self.condition, a, b)


class UnivariateSwitch(Switch, Univariate):
    a: Univariate
    b: Univariate

    def log_mass(self, low: Expr, high: Expr) -> Expr:
        return where(self.condition, self.a.log_mass(low, high), self.b.log_mass(low, high))
