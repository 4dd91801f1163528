"""The LKJ distribution of correlation matrices (Lewandowski, Kurowicka and Joe 2009)."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from pgmcli.distributions.base import DataclassDistribution, DrawContext, Requirement
from pgmcli.distributions.elliptical import SYMMETRY_TOLERANCE
from pgmcli.distributions.scalar import POSITIVE
from pgmcli.expr.graph import Array, Axes, Axis, Expr, align_axes, iota, make_input, to_expr
from pgmcli.expr.linalg import decompositions
from pgmcli.expr.linalg.structure import identity, matmul, transpose
from pgmcli.expr.ops.arithmetic import exp, log1p, mask_log_prob, where
from pgmcli.expr.ops.indexing import cumulative_sum, reduce_all, reduce_sum
from pgmcli.expr.ops.special import lgamma


@dataclass(frozen=True, eq=False)
class Lkj(DataclassDistribution):
    name: ClassVar[str] = "lkj"
    axis: Axis
    column_axis: Axis
    eta: Expr
    is_discrete = False

    @property
    def event_axes(self) -> Axes:
        return self.axis, self.column_axis

    @property
    def strict_lower_mask(self) -> Expr:
        """Return the mask of the strict lower triangle."""
        return iota(self.column_axis) < iota(self.axis)

    def get_requirements(self) -> list[Requirement]:
        return [POSITIVE.make_requirement("eta", self.eta)]

    def get_bounds(self) -> tuple[Expr, Expr]:
        # A continuous node is assumed never to attain its bounds.
        return to_expr(-1), to_expr(1 + SYMMETRY_TOLERANCE)

    def is_in_support(self, x: Expr) -> Expr:
        expected = where(identity(*self.event_axes), 1, transpose(x, *self.event_axes))
        is_symmetric = reduce_all(abs(x - expected) <= SYMMETRY_TOLERANCE, self.event_axes)
        return is_symmetric & decompositions.is_definite(x, *self.event_axes)

    def log_density(self, x: Expr) -> Expr:
        shape, partial_count = self._compute_beta_shape(), self.axis.size - 1 - iota(self.column_axis)
        log_beta_normaliser = (2 * shape - 1) * math.log(2) + 2 * lgamma(shape) - lgamma(2 * shape)
        log_normaliser = reduce_sum(partial_count * log_beta_normaliser, [self.column_axis])
        log_kernel = (self.eta - 1) * decompositions.log_determinant(x, *self.event_axes)
        return mask_log_prob(self.is_in_support(x), log_kernel - log_normaliser)

    def draw_samples(self, context: DrawContext) -> Array:
        valid_mask = context.evaluate(self.is_valid())
        partials = make_input("partial correlation", context.axes)
        shape = np.where(valid_mask, context.evaluate(self._compute_beta_shape()), 1)
        draws = np.clip(2 * context.rng.beta(shape, shape) - 1, math.nextafter(-1, 0), math.nextafter(1, 0))
        context = replace(context, values={partials: align_axes(draws, context.axes, partials.axes)})
        matrices = context.evaluate(self.build_matrix(partials, log1p(-(partials**2))))
        return np.where(valid_mask, matrices, math.nan)

    def get_centre(self) -> Expr:
        return identity(*self.event_axes)

    def build_matrix(self, partials: Expr, log_residual_variance: Expr) -> Expr:
        """Build the matrix from the strict lower triangles of `partials` z and of log(1 - z²)."""
        log_terms, eye = where(self.strict_lower_mask, log_residual_variance, 0), identity(*self.event_axes)
        residual_sd = exp(0.5 * (cumulative_sum(log_terms, self.column_axis) - log_terms))
        factor = where(self.strict_lower_mask, partials, eye) * residual_sd
        return where(eye, 1, matmul(factor, transpose(factor, *self.event_axes), *self.event_axes))

    def _compute_beta_shape(self) -> Expr:
        """Return the symmetric beta shape of the partial correlations in each column but the last."""
        return self.eta + 0.5 * abs(self.axis.size - 2 - iota(self.column_axis))
