"""Estimates the log density from a subsample of the rows, for searches that tolerate error."""

from collections.abc import Sequence

import numpy as np

from pgmcli.expr.graph import Axis, Expr, make_data
from pgmcli.expr.ops.indexing import restrict
from pgmcli.rewrite.factor_graph import Factor

SUBSAMPLE_SIZE = 1000


def subsample_factors(factors: Sequence[Factor], free_variables: Sequence[Expr]) -> list[Factor] | None:
    """Return `factors` on subsampled rows, or None if no plate exceeds `4 * SUBSAMPLE_SIZE` rows."""
    parameter_axes = {axis for variable in free_variables for axis in variable.axes}
    long_axes = {axis for factor in factors for axis in factor.axes[:1] if axis.size > 4 * SUBSAMPLE_SIZE}
    row_indices = {axis: _sample_row_indices(axis) for axis in long_axes - parameter_axes}

    def subsample_factor(factor: Factor) -> Factor:
        if not factor.axes or (axis := factor.axes[0]) not in row_indices:
            return factor
        weight = make_data(axis.size / SUBSAMPLE_SIZE)
        log_density = weight * restrict(factor.log_density, {axis: row_indices[axis]})
        return Factor(log_density, (*row_indices[axis].axes, *factor.axes[1:]))

    return list(map(subsample_factor, factors)) if row_indices else None


def _sample_row_indices(axis: Axis) -> Expr:
    """Return a stratified sample of the rows of `axis`; random offsets avoid aliasing periodic data."""
    offsets = np.random.default_rng(0).random(SUBSAMPLE_SIZE)
    rows = np.floor((np.arange(SUBSAMPLE_SIZE) + offsets) * (axis.size / SUBSAMPLE_SIZE))
    return make_data(rows, [Axis(axis.name, SUBSAMPLE_SIZE)])
