"""Defines model nodes, and the term that each adds to the log density."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pgmcli.distributions import Distribution, Elliptical, Truncated, Univariate
from pgmcli.distributions.vector import UnweightedCategorical
from pgmcli.errors import Location
from pgmcli.expr.graph import Axes, Axis, Expr, count_elements, drop_axes, iota, merge_axes, to_expr
from pgmcli.expr.ops.arithmetic import and_all, mask_log_prob, split_conjuncts, where
from pgmcli.expr.ops.indexing import reduce_all, reduce_sum, take
from pgmcli.model.plates import Plates, get_plate_axes
from pgmcli.model.values import Labelled, Numeric, Value

Kind = Literal["random", "deterministic", "fixed", "selection", "structure"]
EMPTY_MASK = to_expr(0)


@dataclass(frozen=True)
class NodeObservation:
    """Holds fixed expressions on the node's plates. The missing and limit masks are disjoint."""

    values: Expr
    missing_mask: Expr = EMPTY_MASK
    upper_limit_mask: Expr = EMPTY_MASK
    lower_limit_mask: Expr = EMPTY_MASK
    unpredictable_mask: Expr = EMPTY_MASK  # missing, with a missing value among its arguments
    unmodelled_mask: Expr = EMPTY_MASK  # excluded by `when`; disjoint from `latent_mask`

    @property
    def latent_mask(self) -> Expr:
        return self.missing_mask | self.upper_limit_mask | self.lower_limit_mask

    @property
    def is_censored(self) -> bool:
        return self.upper_limit_mask is not EMPTY_MASK or self.lower_limit_mask is not EMPTY_MASK

    def get_bounds(self) -> tuple[Expr, Expr]:
        """Return the lower and upper bounds that censoring imposes on each latent element."""
        low = where(self.lower_limit_mask, self.values, -math.inf)
        return low, where(self.upper_limit_mask, self.values, math.inf)


@dataclass(frozen=True, eq=False)
class ExtraTerm:
    """Adds the sum of `log_weight` over `axes` to the log density, for a factor or a selection."""

    name: str
    log_weight: Expr
    axes: Axes
    location: Location
    parents: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    location: Location
    kind: Kind
    plates: Plates
    parents: tuple[str, ...]
    value: Value | None = None  # the value that expressions referring to the node read
    distribution: Distribution | None = None
    variable: Expr | None = None  # the unobserved elements; None if all are observed
    observation: NodeObservation | None = None
    is_observed: bool = False
    ordered_axis: Axis | None = None
    chain_axis: Axis | None = None  # the axis along which a random node depends on its earlier elements
    cycle: Sequence[Node] = field(default=(), repr=False)  # that chain's random nodes, parents first
    marginalise: bool = True
    label: str | None = None
    unit: str | None = None

    @property
    def axes(self) -> Axes:
        return merge_axes(get_plate_axes(self.plates))

    @property
    def size(self) -> int:
        return count_elements(self.axes)

    @property
    def is_field_member(self) -> bool:
        return isinstance(self.distribution, UnweightedCategorical)

    @property
    def has_table_plate(self) -> bool:
        return any(plate.table for plate in self.plates)

    @property
    def state_labels(self) -> Sequence[str] | None:
        return self.value.labels if isinstance(self.value, Labelled) else None

    @property
    def expr(self) -> Expr:
        assert isinstance(self.value, Numeric | Labelled)
        return self.value.expr

    @property
    def dist(self) -> Distribution:
        """Return `distribution`, asserting that the node is random."""
        assert self.distribution
        return self.distribution

    @property
    def exempt_mask(self) -> Expr:
        """Return the mask of elements whose distribution arguments are exempt from validation."""
        return self.observation.unpredictable_mask | self.unmodelled_mask if self.observation else EMPTY_MASK

    @property
    def predictable_dist(self) -> Distribution:
        """Return `dist` with unpredictable elements decoupled, so their NaN arguments do not spread."""
        dist, observation = self.dist, self.observation
        if isinstance(dist, Elliptical) and observation and observation.unpredictable_mask is not EMPTY_MASK:
            return dist.decouple_elements(observation.unpredictable_mask)
        return dist

    @property
    def unmodelled_mask(self) -> Expr:
        return self.observation.unmodelled_mask if self.observation else EMPTY_MASK

    @property
    def censored_dist(self) -> Distribution:
        """Return the distribution of a latent element, truncated to its censoring bounds."""
        if not self.observation or not self.observation.is_censored:
            return self.dist
        assert isinstance(self.dist, Univariate)
        return Truncated(self.dist, *self.observation.get_bounds())

    @property
    def term_axes(self) -> Axes:
        """Return the axes over which the result of `build_log_term` is summed."""
        return drop_axes(self.axes, [*self.dist.event_axes, *filter(None, [self.ordered_axis])])

    def build_log_term(self, marginalise_latent: bool = False) -> Expr:
        """Return the log-density term. `marginalise_latent` is valid only for a leaf node."""
        return where(self.unmodelled_mask, 0, self._build_unmasked_term(marginalise_latent))

    def _build_unmasked_term(self, marginalise_latent: bool) -> Expr:
        dist, observation = self.dist, self.observation
        if observation is None:
            return self._constrain_order(dist.checked_log_density(self.expr))
        if self.variable is None:
            return self._constrain_order(dist.checked_log_density(observation.values))
        if not marginalise_latent:
            low, high = observation.get_bounds()
            is_within_bounds = (low <= self.expr) & (self.expr <= high)
            return mask_log_prob(is_within_bounds, dist.checked_log_density(self.expr))
        values, missing_mask = observation.values, observation.missing_mask
        exempt_mask = observation.unpredictable_mask
        exempt_mask = reduce_all(exempt_mask, dist.event_axes) if dist.event_axes else exempt_mask
        conjuncts = split_conjuncts(self.predictable_dist.is_valid())
        is_valid = and_all(exempt_mask | conjunct for conjunct in conjuncts if conjunct.is_variable)
        if isinstance(dist, Elliptical):
            return mask_log_prob(is_valid, dist.marginal_log_density(values, ~missing_mask))
        term = where(missing_mask, mask_log_prob(is_valid, 0), dist.checked_log_density(values))
        lower_tail = observation.upper_limit_mask, to_expr(-math.inf), values
        upper_tail = observation.lower_limit_mask, values, to_expr(math.inf)
        for censored_mask, low, high in (lower_tail, upper_tail):
            if censored_mask is not EMPTY_MASK:
                assert isinstance(dist, Univariate)
                term = where(censored_mask, mask_log_prob(dist.is_valid(), dist.log_mass(low, high)), term)
        return term

    def _constrain_order(self, term: Expr) -> Expr:
        if self.ordered_axis is None:
            return term
        axis = self.ordered_axis
        previous_value = take(self.expr, {axis: iota(axis) - 1})
        is_sorted = reduce_all((iota(axis) < 1) | (previous_value <= self.expr), [axis])
        return mask_log_prob(is_sorted, reduce_sum(term, [axis]) + math.lgamma(axis.size + 1))
