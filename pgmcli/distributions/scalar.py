"""The base class of the named univariate families. A family is a subclass of `ScalarFamily`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from pgmcli.distributions.base import DrawContext, Requirement, Univariate
from pgmcli.expr.graph import Array, Expr, Operand, to_expr
from pgmcli.expr.ops.arithmetic import equal, floor, is_finite, log, mask_log_prob, maximum, minimum, where
from pgmcli.expr.ops.special import log_difference

Rng = np.random.Generator
MIN_POSITIVE = float(np.finfo(float).tiny)  # replaces a positive draw that underflows
MIDPOINT_THRESHOLD = 1e-6  # an interval with a smaller fraction of its tail mass uses the midpoint rule


@dataclass(frozen=True)
class Domain:
    message: str
    contains: Callable[[Expr], Expr]

    def make_requirement(self, argument: str, value: Expr) -> Requirement:
        return Requirement(argument, value, self.contains(value), self.message)


def is_integer(x: Expr) -> Expr:
    return equal(floor(x), x)


REAL = Domain("must be a finite number", is_finite)
POSITIVE = Domain("must be positive and finite", lambda x: (x > 0) & (x < math.inf))
NON_NEGATIVE = Domain("must be non-negative and finite", lambda x: (x >= 0) & (x < math.inf))


class Parameter:
    """A descriptor that declares the next argument of a family and reads it from an instance."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain

    def __set_name__(self, family: Family, name: str) -> None:
        self.index = len(family.parameters)
        family.parameters = (*family.parameters, name)
        family.domains = (*family.domains, self.domain)

    def __get__(self, distribution: ScalarFamily, family: Family) -> Expr:
        return distribution.args[self.index]


class ScalarFamily(Univariate):
    """A univariate family. Its private density, tail and sampling methods need only hold on the support.

    Defining `name` registers it for specs. Families with the same `name` are alternative parametrisations,
    which a call selects by keyword.
    """

    name: ClassVar[str]
    parameters: ClassVar[tuple[str, ...]] = ()
    domains: ClassVar[tuple[Domain, ...]] = ()
    constant_bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # returned by `get_bounds`
    is_discrete = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            variants = FAMILIES.get(cls.name, ())
            is_duplicate = any(variant.parameters == cls.parameters for variant in variants)
            assert not is_duplicate, f"`{cls.name}` is already registered with parameters {cls.parameters}"
            FAMILIES[cls.name] = (*variants, cls)

    def __init__(self, *args: Operand) -> None:
        assert len(args) == len(self.parameters)
        self.args = tuple(map(to_expr, args))

    @abstractmethod
    def _log_density(self, x: Expr) -> Expr: ...

    @abstractmethod
    def _log_cdf(self, x: Expr) -> Expr: ...

    @abstractmethod
    def _log_sf(self, x: Expr) -> Expr: ...

    @abstractmethod
    def _draw_variates(self, rng: Rng, *args: Any, **kwargs: Any) -> Array:
        """Return one draw per element of `args`: a valid one-dimensional array for each parameter."""

    @property
    def family(self) -> Family:
        return type(self)

    def get_arguments(self) -> tuple[Expr, ...]:
        return self.args

    def map_arguments(self, transform: Callable[[Expr], Expr]) -> Self:
        return type(self)(*map(transform, self.args))

    def get_requirements(self) -> list[Requirement]:
        return list(map(Domain.make_requirement, self.domains, self.parameters, self.args, strict=True))

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(self.constant_bounds[0]), to_expr(self.constant_bounds[1])

    def is_in_support(self, x: Expr) -> Expr:
        low, high = self.get_bounds()
        if low.literal == -math.inf and high.literal == math.inf:
            return to_expr(1)
        is_in_bounds = (low <= x) & (x < high if high.literal == math.inf else x <= high)
        return is_in_bounds & is_integer(x) if self.is_discrete else is_in_bounds

    def log_density(self, x: Expr) -> Expr:
        return mask_log_prob(self.is_in_support(x), self._log_density(x))

    def log_cdf(self, x: Expr) -> Expr:
        return self._evaluate_tail(self._log_cdf, x, -math.inf, 0)

    def log_sf(self, x: Expr) -> Expr:
        return self._evaluate_tail(self._log_sf, x, 0, -math.inf)

    def log_mass(self, low: Expr, high: Expr) -> Expr:
        if low.literal == -math.inf:
            return self.log_cdf(high)
        exclusive_low = -floor(-low) - 1 if self.is_discrete else low
        if high.literal == math.inf:
            return self.log_sf(exclusive_low)
        # Subtract within the smaller tail, to preserve precision.
        log_lower_tail, log_upper_tail = self.log_cdf(high), self.log_sf(exclusive_low)
        log_tail = where(log_lower_tail < log_upper_tail, log_lower_tail, log_upper_tail)
        log_excess = where(log_lower_tail < log_upper_tail, self.log_cdf(exclusive_low), self.log_sf(high))
        log_probability = log_difference(log_tail, log_excess)
        if self.is_discrete:
            return log_probability
        start, end = maximum(low, self.get_bounds()[0]), minimum(high, self.get_bounds()[1])
        estimate = mask_log_prob(start < end, self._log_density(0.5 * (start + end)) + log(end - start))
        return where(log_tail - log_excess < MIDPOINT_THRESHOLD, estimate, log_probability)

    def draw_samples(self, context: DrawContext) -> Array:
        validity, *args = context.evaluate_all([self._validity, *self.args])
        valid_mask = validity != 0
        with np.errstate(all="ignore"):
            if valid_mask.all():
                draws = self._draw_variates(context.rng, *(arg.flatten() for arg in args))
                return draws.reshape(context.shape)
            draws = np.full(context.shape, math.nan)
            draws[valid_mask] = self._draw_variates(context.rng, *(arg[valid_mask] for arg in args))
        return draws

    @cached_property
    def _validity(self) -> Expr:
        return self.is_valid()

    def _evaluate_tail(self, formula: Callable[[Expr], Expr], x: Expr, below: float, above: float) -> Expr:
        """Return `formula(x)` within the support, and the constants `below` and `above` outside it."""
        if x.literal in (-math.inf, math.inf):
            return to_expr(below if x.literal == -math.inf else above)
        low, high = self.get_bounds()
        is_below, point = (x < low, floor(x)) if self.is_discrete else (x <= low, x)
        return where(is_below, below, where(x >= high, above, formula(point)))


Family = type[ScalarFamily]
FAMILIES: dict[str, tuple[Family, ...]] = {}  # the parametrisations of each name, default first


def is_regular_power(distance: Expr, exponent: Expr) -> Expr:
    """Return the condition that `distance ** exponent` is neither 0 nor infinite."""
    return (distance > 0) | equal(exponent, 0)
