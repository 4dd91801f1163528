"""Computes leave-one-out cross-validation by PSIS (Vehtari, Gelman and Gabry 2017)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.diagnostics.mcmc import compute_ess, split_into_blocks
from pgmcli.diagnostics.psis import compute_k_threshold, smooth_log_ratios
from pgmcli.errors import format_names
from pgmcli.expr.graph import Array, Expr, count_elements
from pgmcli.infer.log_likelihood import NoScoreError, ObservationGroup, build_row_likelihood
from pgmcli.model import ModelIR
from pgmcli.target.recovery import thin_draws

MAX_ELEMENTS = 50_000_000  # rows times draws
MIN_DRAWS = 200

type Draws = Mapping[Expr, Array]  # each `[chain, draw, *axes]`


@dataclass(frozen=True)
class LooResult:
    row_names: Sequence[str]
    pointwise_elpd: Array  # the log density of each row, given the others
    pareto_k: Array
    k_threshold: float  # the maximum reliable `pareto_k` for the draw count
    p_loo: float  # the effective number of parameters
    monte_carlo_error: float

    @property
    def elpd(self) -> float:
        return float(self.pointwise_elpd.sum())

    @property
    def unreliable_rows(self) -> list[str]:
        """The rows whose Pareto k exceeds `k_threshold`, in decreasing order of k."""
        return [self.row_names[i] for i in np.argsort(-self.pareto_k) if self.pareto_k[i] > self.k_threshold]


def compute_standard_error(pointwise_elpd: Array) -> float:
    """Return the standard error of the sum of `pointwise_elpd` over replicated data sets."""
    return math.sqrt(len(pointwise_elpd) * pointwise_elpd.var(ddof=1)) if len(pointwise_elpd) > 1 else 0.0


def cross_validate(model: ModelIR, groups: Sequence[ObservationGroup], draws: Draws, jobs: int) -> LooResult:
    """Compute PSIS-LOO over the rows of `groups`."""
    if not groups:
        raise NoScoreError("no node is observed, so PSIS-LOO has no likelihood to evaluate")
    likelihoods = [build_row_likelihood(model, group) for group in groups]
    row_count = sum(count_elements(group.axes) for group in groups)
    max_draws = MAX_ELEMENTS // row_count
    if max_draws < MIN_DRAWS:
        raise NoScoreError(f"the row count {row_count:,} exceeds the limit of {MAX_ELEMENTS // MIN_DRAWS:,}")
    required_variables = {variable for likelihood in likelihoods for variable in likelihood.variables}
    require_draws(model, required_variables, draws)
    thinned_draws = {variable: thin_draws(draws[variable], max_draws) for variable in required_variables}
    chain_count, draw_count = next((array.shape[:2] for array in thinned_draws.values()), (1, MIN_DRAWS))
    values = {variable: array.reshape(-1, *array.shape[2:]) for variable, array in thinned_draws.items()}
    pool_size, no_draws = chain_count * draw_count, np.empty((0, 0, 0))
    log_likelihoods = np.hstack([likelihood.evaluate(values, pool_size, jobs) for likelihood in likelihoods])
    row_names = [name for group in groups for name in group.to_node_draws(no_draws).list_element_names()]
    if not (finite_mask := np.isfinite(log_likelihoods).all(axis=0)).all():
        name = row_names[finite_mask.argmin()]
        invalid_count = np.count_nonzero(~np.isfinite(log_likelihoods[:, finite_mask.argmin()]))
        raise NoScoreError(f"the log likelihood of `{name}` is not finite in {invalid_count:,} draws")
    return _compute_loo(row_names, log_likelihoods, chain_count)


def require_draws(model: ModelIR, variables: set[Expr], draws: Draws) -> None:
    if missing_variables := variables - draws.keys():
        names = [node.name for node in model.latent_nodes if node.variable in missing_variables]
        subject = format_names(names) or "a mixture component"
        raise NoScoreError(f"posterior.nc does not store every draw of {subject}")


def _compute_loo(row_names: Sequence[str], log_likelihoods: Array, chain_count: int) -> LooResult:
    draw_count, row_count = log_likelihoods.shape
    pointwise_elpd, pareto_k = np.empty(row_count), np.empty(row_count)
    in_sample_lpd, influence = 0.0, np.zeros(draw_count)
    for block in split_into_blocks(row_count, draw_count):
        log_weights, pareto_k[block] = smooth_log_ratios(-log_likelihoods[:, block])
        pointwise_elpd[block] = _compute_log_sum_exp(log_weights + log_likelihoods[:, block])
        in_sample_lpd += (_compute_log_sum_exp(log_likelihoods[:, block]) - math.log(draw_count)).sum()
        influence += draw_count * np.exp(log_weights).sum(axis=1)
    mcse = math.sqrt(estimate_mean_variance(influence.reshape(chain_count, -1)))
    p_loo = float(in_sample_lpd - pointwise_elpd.sum())
    return LooResult(row_names, pointwise_elpd, pareto_k, compute_k_threshold(draw_count), p_loo, mcse)


def estimate_mean_variance(draws: Array) -> float:
    """Estimate the variance of the mean of `draws`, `[chain, draw]`, allowing for autocorrelation."""
    ess = float(compute_ess(draws[None])[0])
    return float(draws.var()) / (ess if ess > 0 else draws.size)


def _compute_log_sum_exp(log_values: Array) -> Array:
    maximum = log_values.max(axis=0)
    return maximum + np.log(np.exp(log_values - maximum).sum(axis=0))
