"""The interface between the compiler and a distribution whose arguments are expressions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Axes, Expr, broadcast_axes, get_shape, to_expr
from pgmcli.expr.ops.arithmetic import and_all, floor, mask_log_prob

SUM_TOLERANCE = 1e-6  # for the sum of a probability vector

SUM_TO_ONE = "must sum to 1"
SYMMETRIC = "must be symmetric"


@dataclass(frozen=True)
class Requirement:
    """An element-wise constraint on an argument, such as "`sigma` must be positive"."""

    argument: str  # named in the diagnostic; `2.sigma` belongs to a mixture's second component
    value: Expr  # reported where `condition` is false
    condition: Expr
    message: str
    is_local: bool = False  # a violation zeroes only one component, which `log_density` handles
    value_prefix: str = "is"  # precedes `value` in the diagnostic: `but is -1`


def require_unit_sum(argument: str, total: Expr) -> Requirement:
    return Requirement(argument, total, abs(total - 1) <= SUM_TOLERANCE, SUM_TO_ONE)


@dataclass(frozen=True)
class DrawContext:
    """A request for `count` joint draws of a node over `axes`, given the input `values`."""

    axes: Axes
    values: Mapping[Expr, Array]
    count: int
    rng: np.random.Generator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, *get_shape(self.axes)

    def evaluate(self, expr: Expr) -> Array:
        return self.evaluate_all([expr])[0]

    def evaluate_all(self, exprs: Sequence[Expr]) -> list[Array]:
        results = zip(evaluate(exprs, self.values), exprs, strict=True)
        return [np.broadcast_to(broadcast_axes(array, x.axes, self.axes), self.shape) for array, x in results]


class Distribution(ABC):
    @property
    def event_axes(self) -> Axes:
        """Return the axes of one draw, which `log_density` sums over."""
        return ()

    @property
    @abstractmethod
    def is_discrete(self) -> bool: ...

    @property
    def is_proper(self) -> bool:
        return True

    @property
    def is_circular(self) -> bool:
        return False

    @abstractmethod
    def get_arguments(self) -> tuple[Expr, ...]:
        """Return every expression that parametrises the distribution."""

    @abstractmethod
    def map_arguments(self, transform: Callable[[Expr], Expr]) -> Self:
        """Return a copy of the distribution with `transform` applied to each argument."""

    @abstractmethod
    def get_requirements(self) -> list[Requirement]: ...

    @abstractmethod
    def get_bounds(self) -> tuple[Expr, Expr]:
        """Return the lower and upper bounds of the support, as literal infinities where it is unbounded."""

    @abstractmethod
    def is_in_support(self, x: Expr) -> Expr:
        """Return the condition that `x` is in the support."""

    @abstractmethod
    def log_density(self, x: Expr) -> Expr:
        """Return the normalised log density at `x`, -inf outside the support, assuming valid arguments."""

    @abstractmethod
    def draw_samples(self, context: DrawContext) -> Array:
        """Return draws of shape `context.shape`, with NaN where a requirement is violated."""

    def get_centre(self) -> Expr | None:
        """Return the mean, or the location or median where that is more suitable for plotting."""
        return None

    def is_valid(self) -> Expr:
        requirements = self.get_requirements()
        return and_all(requirement.condition for requirement in requirements if not requirement.is_local)

    def checked_log_density(self, x: Expr) -> Expr:
        return mask_log_prob(self.is_valid(), self.log_density(x))

    def _mask_invalid_draws(self, context: DrawContext, draws: Array) -> Array:
        return np.where(context.evaluate(self.is_valid()), draws, math.nan)


@dataclass(frozen=True, eq=False)
class DataclassDistribution(Distribution):
    """A distribution whose arguments are its `Expr` fields and the arguments of its `Distribution` fields."""

    def get_arguments(self) -> tuple[Expr, ...]:
        arguments: list[Expr] = []
        for value in self._get_argument_fields().values():
            arguments += [value] if isinstance(value, Expr) else value.get_arguments()
        return tuple(arguments)

    def map_arguments(self, transform: Callable[[Expr], Expr]) -> Self:
        changes: dict[str, Any] = {}
        for name, value in self._get_argument_fields().items():
            changes[name] = transform(value) if isinstance(value, Expr) else value.map_arguments(transform)
        return replace(self, **changes)

    def _get_argument_fields(self) -> dict[str, Expr | Distribution]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Expr | Distribution)}


class Univariate(Distribution):
    """A distribution of scalars. Its tail functions accept any value, including infinities."""

    @abstractmethod
    def log_mass(self, low: Expr, high: Expr) -> Expr:
        """Return the log probability of the closed interval `[low, high]`."""

    def log_cdf(self, x: Expr) -> Expr:
        """Return `log P(X <= x)`."""
        return self.log_mass(to_expr(-math.inf), x)

    def log_sf(self, x: Expr) -> Expr:
        """Return `log P(X > x)`."""
        return self.log_mass(floor(x) + 1 if self.is_discrete else x, to_expr(math.inf))
