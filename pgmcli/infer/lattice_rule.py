"""Integrate out each row's latents with a lattice rule that contains their posterior draw.

The lattice is mapped through a logistic fit to each element's draws, and shifted (Cranley and Patterson 1976)
so that one point is the draw. The rule's reciprocal is then an unbiased estimate of the integral's
reciprocal, as leave-one-out requires: a coarse rule increases the variance of the weights, but adds no bias.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Axes, Axis, Expr, broadcast_axes, drop_axes, iota, make_data, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import logsumexp, reduce_sum
from pgmcli.model import Node
from pgmcli.rewrite.reparameterise.transforms import map_to_support

UNIVARIATE_POINTS = 48
LATTICE_POINTS, LATTICE_GENERATOR = 61, 17  # Korobov lattice, for several latents per row
LOGISTIC_SCALE = 0.9  # in standard deviations of the draws


def integrate_latents(
    log_density: Expr,
    row_axes: Axes,
    latents: Sequence[Node],
    draws: Mapping[Expr, Array],
    ranges: RangeAnalysis,
) -> Expr:
    """Return the log integral of `exp(log_density)` over `latents`, whose values shift the lattice."""
    sizes = [graph.count_elements(drop_axes(node.axes, row_axes)) for node in latents]
    lattice = Axis("point", UNIVARIATE_POINTS if sum(sizes) == 1 else LATTICE_POINTS)
    multipliers = iter([pow(LATTICE_GENERATOR, dimension, lattice.size) for dimension in range(sum(sizes))])
    abscissas, log_volume = {}, to_expr(-math.log(lattice.size))
    for node, size in zip(latents, sizes, strict=True):
        assert node.variable is not None
        inner_axes = drop_axes(node.axes, row_axes)
        increment = make_data([next(multipliers) for _ in range(size)], inner_axes) / lattice.size
        shifts = iota(lattice) * increment
        abscissas[node.variable], log_jacobian = _build_abscissas(node, shifts, draws, ranges)
        missing_mask = node.observation.latent_mask if node.observation else to_expr(1)
        log_volume += reduce_sum(ops.where(missing_mask, log_jacobian, 0), inner_axes)
    terms = graph.substitute([log_density], abscissas)[0] + log_volume
    return logsumexp(ops.mask_log_prob(terms < math.inf, terms), [lattice])


def _build_abscissas(
    node: Node, shifts: Expr, draws: Mapping[Expr, Array], ranges: RangeAnalysis
) -> tuple[Expr, Expr]:
    """Return the value of `node` at each lattice point, and the log Jacobian of the mapping."""
    latent = node.variable
    assert latent is not None
    low, high = node.censored_dist.get_bounds()
    bounds = low if low.is_fixed else to_expr(-math.inf), high if high.is_fixed else to_expr(math.inf)
    unconstrained = map_to_support(latent, latent, *bounds, ranges)[2]
    sample = broadcast_axes(evaluate([unconstrained], draws)[0], unconstrained.axes, latent.axes)
    lower, median, upper = np.quantile(sample[:: 1 + len(sample) // 1000], [0.16, 0.5, 0.84], axis=0)
    centre = make_data(median, latent.axes)
    scale = make_data(LOGISTIC_SCALE * (upper - lower) / 2, latent.axes)
    draw_logit = (unconstrained - centre) / scale
    shifted_quantile = ops.sigmoid(draw_logit) + shifts
    quantile = shifted_quantile - ops.floor(shifted_quantile)
    logit = ops.where(ops.equal(shifts, 0), draw_logit, ops.log(quantile / (1 - quantile)))
    value, log_jacobian, _ = map_to_support(centre + scale * logit, latent, *bounds, ranges)
    return value, log_jacobian + ops.log(scale) + logit + 2 * ops.softplus(-logit)
