"""Multivariate distributions with a location vector and a covariance or scale matrix."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from pgmcli.distributions.base import SYMMETRIC, DrawContext, Requirement
from pgmcli.distributions.scalar import POSITIVE, REAL
from pgmcli.distributions.vector import VectorDistribution
from pgmcli.expr import graph
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Axis, Expr, align_axes, drop_axes, make_input, make_size, to_expr
from pgmcli.expr.linalg import decompositions
from pgmcli.expr.linalg.structure import diagonal, identity, is_symmetric, matvec, transpose
from pgmcli.expr.ops.arithmetic import and_all, is_finite, log, log1p, mask_log_prob, sqrt, where
from pgmcli.expr.ops.indexing import reduce_all, reduce_max, reduce_sum, rename_axis, restrict
from pgmcli.expr.ops.special import LOG_2PI, lgamma

SYMMETRY_TOLERANCE = 1e-8  # on the correlation scale; a numerically inverted matrix is rarely exact
SINGULARITY_TOLERANCE = 1e-14  # the fraction of a variance that is treated as 0


def require_symmetric(argument: str, matrix: Expr, row: Axis, column: Axis) -> list[Requirement]:
    """Require `matrix` to be symmetric, unless it is by construction. Other requirements detect NaN."""
    if decompositions.is_small(row):
        elements = [[restrict(matrix, {row: i, column: j}) for j in range(row.size)] for i in range(row.size)]
        if all(elements[i][j] is elements[j][i] for i in range(row.size) for j in range(i)):
            return []
    if is_symmetric(matrix, row, column):
        return []
    asymmetry, sd = abs(matrix - transpose(matrix, row, column)), sqrt(abs(diagonal(matrix, row, column)))
    is_asymmetric = asymmetry > SYMMETRY_TOLERANCE * sd * rename_axis(sd, row, column)
    condition, value = reduce_all(~is_asymmetric, [row, column]), reduce_max(asymmetry, [row, column])
    return [Requirement(argument, value, condition, SYMMETRIC, value_prefix="differs from its transpose by")]


def require_definite(argument: str, matrix: Expr, row: Axis, column: Axis, strict: bool) -> Requirement:
    tested_matrix = matrix
    if strict and matrix.is_fixed:  # rounding error alone can let a singular matrix factorise
        tested_matrix = where(identity(row, column), matrix * (1 - SINGULARITY_TOLERANCE), matrix)
    predicate = decompositions.is_definite if strict else decompositions.is_semidefinite
    condition = predicate(tested_matrix, row, column)
    message = f"must be positive {'definite' if strict else 'semidefinite'}"
    min_eigenvalue = decompositions.compute_min_eigenvalue(matrix, row, column)
    return Requirement(argument, min_eigenvalue, condition, message, value_prefix="has an eigenvalue of")


@dataclass(frozen=True, eq=False)
class Elliptical(VectorDistribution):
    """A distribution of vectors along `axis`, with either `cov` or `precision` over it and `column_axis`.

    A singular `cov` is valid and can be sampled, but has no density.
    """

    name: ClassVar[str]
    column_axis: Axis
    mu: Expr
    cov: Expr | None = None
    precision: Expr | None = None
    is_discrete = False

    @property
    def matrix_axes(self) -> tuple[Axis, Axis]:
        return self.axis, self.column_axis

    @property
    def matrix(self) -> Expr:
        """Return `cov` or `precision`, whichever is set."""
        matrix = self.precision if self.cov is None else self.cov
        assert matrix is not None
        return matrix

    def get_covariance(self) -> Expr:
        return decompositions.invert_matrix(self.matrix, *self.matrix_axes) if self.cov is None else self.cov

    def get_requirements(self) -> list[Requirement]:
        return [*self._get_explicit_requirements(), self.require_definite(strict=self.cov is None)]

    def require_definite(self, strict: bool) -> Requirement:
        return require_definite(self._matrix_name, self.matrix, *self.matrix_axes, strict)

    def get_bounds(self) -> tuple[Expr, Expr]:
        return to_expr(-math.inf), to_expr(math.inf)

    def is_in_support(self, x: Expr) -> Expr:
        return self._test_all_elements(is_finite, x)

    def get_centre(self) -> Expr:
        return self.mu

    def log_density(self, x: Expr) -> Expr:
        residual, dimension = x - self.mu, make_size(self.event_axes)
        if self.cov is not None:
            return self._residual_log_density(self.cov, residual, dimension)
        quadratic_form = reduce_sum(residual * matvec(self.matrix, residual, *self.matrix_axes), [self.axis])
        log_prob = self._radial_log_density(quadratic_form, dimension)
        log_prob += 0.5 * decompositions.log_determinant(self.matrix, *self.matrix_axes)
        return mask_log_prob(decompositions.is_definite(self.matrix, *self.matrix_axes), log_prob)

    def checked_log_density(self, x: Expr) -> Expr:
        is_valid = and_all(requirement.condition for requirement in self._get_explicit_requirements())
        return mask_log_prob(is_valid, self.log_density(x))

    def marginal_log_density(self, x: Expr, observed_mask: Expr) -> Expr:
        """Return the marginal log density of `x` at `observed_mask`, assuming valid arguments."""
        cov, residual = self._mask_covariance(observed_mask), where(observed_mask, x - self.mu, 0)
        return self._residual_log_density(cov, residual, reduce_sum(observed_mask, self.event_axes))

    def decouple_elements(self, mask: Expr) -> Self:
        """Make the elements in `mask` uncorrelated, with location 0 and scale 1; preserve the others."""
        if self.cov is None:  # a block of the precision is not the marginal's precision
            return self
        return replace(self, mu=where(mask, 0, self.mu), cov=self._mask_covariance(~mask))

    def draw_samples(self, context: DrawContext) -> Array:
        noise = self._draw_scale(context, to_expr(0), to_expr(0)) * self._draw_gaussian(context)
        return self._mask_invalid_draws(context, context.evaluate(self.mu) + noise)

    def draw_conditional(self, context: DrawContext, x: Expr, observed_mask: Expr) -> Array:
        """Draw given `x` at `observed_mask`, by correcting an unconditional draw (Hoffman and Ribak 1991)."""
        observed_cov, residual = self._mask_covariance(observed_mask), where(observed_mask, x - self.mu, 0)
        noise_input = make_input("noise", context.axes)
        quadratic_form = decompositions.inverse_quadratic_form(observed_cov, residual, *self.matrix_axes)
        scale = self._draw_scale(context, quadratic_form, reduce_sum(observed_mask, self.event_axes))
        noise = scale * self._draw_gaussian(context)
        values = {**context.values, noise_input: align_axes(noise, context.axes, noise_input.axes)}
        error = where(observed_mask, residual - noise_input, 0)
        solution = decompositions.solve_system(observed_cov, error, *self.matrix_axes)
        weights = replace(context, values=values).evaluate(solution)
        correction = self._apply_matrix(context, self.get_covariance(), weights)
        return self._mask_invalid_draws(context, context.evaluate(self.mu) + noise + correction)

    @abstractmethod
    def _radial_log_density(self, quadratic_form: Expr, dimension: Expr) -> Expr:
        """Return the standardised log density of `dimension` elements, given their `quadratic_form`."""

    @abstractmethod
    def _draw_scale(self, context: DrawContext, quadratic_form: Expr, dimension: Expr) -> Array | float:
        """Draw the scale of a Gaussian draw, given `dimension` elements with this `quadratic_form`."""

    @property
    def _matrix_name(self) -> str:
        return "precision" if self.cov is None else "cov"

    def _test_all_elements(self, predicate: Callable[[Expr], Expr], x: Expr) -> Expr:
        if decompositions.is_small(self.axis):
            return and_all(predicate(restrict(x, {self.axis: i})) for i in range(self.axis.size))
        return reduce_all(predicate(x), self.event_axes)

    def _get_explicit_requirements(self) -> list[Requirement]:
        """Return the requirements that `log_density` does not enforce itself."""
        is_mu_finite = self._test_all_elements(is_finite, self.mu)
        requirement = Requirement("mu", reduce_sum(self.mu, self.event_axes), is_mu_finite, REAL.message)
        return [requirement, *require_symmetric(self._matrix_name, self.matrix, *self.matrix_axes)]

    def _residual_log_density(self, cov: Expr, residual: Expr, dimension: Expr) -> Expr:
        quadratic_form = decompositions.inverse_quadratic_form(cov, residual, *self.matrix_axes)
        log_determinant = decompositions.log_determinant(cov, *self.matrix_axes)
        log_prob = self._radial_log_density(quadratic_form, dimension) - 0.5 * log_determinant
        return mask_log_prob(decompositions.is_definite(cov, *self.matrix_axes), log_prob)

    def _mask_covariance(self, observed_mask: Expr) -> Expr:
        """Return the covariance, with identity rows and columns outside `observed_mask`."""
        pair_mask = observed_mask & rename_axis(observed_mask, self.axis, self.column_axis)
        return where(pair_mask, self.get_covariance(), identity(self.axis, self.column_axis))

    def _draw_gaussian(self, context: DrawContext) -> Array:
        root = decompositions.compute_matrix_root(self.get_covariance(), self.axis, self.column_axis)
        return self._apply_matrix(context, root, context.rng.standard_normal(context.shape))

    def _apply_matrix(self, context: DrawContext, matrix: Expr, vectors: Array) -> Array:
        """Multiply `vectors` by `matrix`, without copying the matrix for each vector."""
        axes = (*drop_axes(context.axes, self.event_axes), self.axis)
        (matrices,) = evaluate([matrix], context.values)
        matrices = graph.broadcast_axes(matrices, matrix.axes, (*axes, self.column_axis))
        products = np.einsum("...ij,...j->...i", matrices, align_axes(vectors, context.axes, axes))
        return align_axes(products, axes, context.axes)


class MvNormal(Elliptical):
    name = "mvnormal"

    def _radial_log_density(self, quadratic_form: Expr, dimension: Expr) -> Expr:
        return -0.5 * (quadratic_form + LOG_2PI * dimension)

    def _draw_scale(self, context: DrawContext, quadratic_form: Expr, dimension: Expr) -> float:
        return 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class MvStudentT(Elliptical):
    name = "mvstudent_t"
    nu: Expr

    def _get_explicit_requirements(self) -> list[Requirement]:
        return [POSITIVE.make_requirement("nu", self.nu), *super()._get_explicit_requirements()]

    def _radial_log_density(self, quadratic_form: Expr, dimension: Expr) -> Expr:
        exponent = 0.5 * (self.nu + dimension)
        log_normaliser = lgamma(exponent) - lgamma(0.5 * self.nu) - 0.5 * dimension * log(math.pi * self.nu)
        return log_normaliser - exponent * log1p(quadratic_form / self.nu)

    def _draw_scale(self, context: DrawContext, quadratic_form: Expr, dimension: Expr) -> Array:
        batch_context = replace(context, axes=drop_axes(context.axes, self.event_axes))
        degrees_of_freedom = batch_context.evaluate(where(self.nu > 0, self.nu, 1) + dimension)
        with np.errstate(all="ignore"):
            chi_squared = context.rng.chisquare(degrees_of_freedom)
            radial_scale = np.sqrt(batch_context.evaluate(self.nu + quadratic_form) / chi_squared)
        return align_axes(radial_scale, batch_context.axes, context.axes)
