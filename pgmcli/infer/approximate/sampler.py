"""Draw independent samples from a Gaussian approximation of the posterior."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from pgmcli.diagnostics import psis
from pgmcli.errors import InputError
from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.infer.approximate.gaussian import Gaussian, fit_laplace, fit_variational
from pgmcli.infer.chains import CHAIN_COUNT, Chains, choose_draw_count
from pgmcli.infer.checks.propriety import check_propriety
from pgmcli.infer.mcmc.driver import MAX_STORED_VALUES
from pgmcli.optimise.multistart.batched_newton import evaluate_log_density
from pgmcli.optimise.multistart.modes import Mode, ZeroDensityError, find_modes
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.deadline import Deadline
from pgmcli.target.protocols import ConditionalDensity, DifferentiableDensity, Target

MAX_AUTO_FULL_RANK_DIMENSIONS = 100  # up to this, `vi` fits correlations
MAX_MODE_SEARCH_DIMENSIONS = 200  # up to this, a mean-field fit starts with a mode search
MAX_FULL_RANK_DIMENSIONS = 1000
DIAGNOSTIC_DRAWS = 4000
BLOCK_VALUES = 1 << 19
MAX_RECENTRINGS, RECENTRING_DRAWS = 2, 64
UNIFORM_ESS_FRACTION = 0.9  # importance ESS per draw, above which the ratios are nearly constant
APPROXIMATION_NOTE = "the draws are from a Gaussian approximation, not from the posterior itself"


class _GaussianFit(NamedTuple):
    target: Target  # possibly recentred
    gaussian: Gaussian
    failures: Sequence[Failure] = ()
    modes: Sequence[Mode] = ()  # those that `gaussian` should cover
    impropriety: Failure | None = None


def sample_approximation(method: str, target: Target, budget: Budget, rng: np.random.Generator) -> Chains:
    """Fit and sample a Gaussian by `method`. Raise `ZeroDensityError` if no initial point is valid."""
    method = _resolve_method(method, len(target.coordinate_names))
    deadline, progress, ess = budget.deadline, budget.progress, budget.ess_targets[-1]
    progress("fitting", None)
    if method == "vi-meanfield" and len(target.coordinate_names) > MAX_MODE_SEARCH_DIMENSIONS:
        fit = _fit_high_dimensional(target, rng, deadline)
    else:
        fit = _fit_at_modes(target, method, rng, deadline)
    target, gaussian, start_time = fit.target, fit.gaussian, deadline.elapsed
    if deadline.expired:
        fit = _GaussianFit(target, gaussian, [Failure("approximation_timeout", threshold=deadline.timeout)])
    progress("sampling", None)
    points, log_ratios = _draw_with_ratios(target, gaussian, ess, rng)
    primary, pareto_k = target.draw_primary_values(points, rng), _estimate_pareto_k(log_ratios)
    accuracy = _describe_accuracy(target, primary, log_ratios[: len(points)], pareto_k)
    shape = (CHAIN_COUNT, len(points) // CHAIN_COUNT, -1)
    return Chains(
        target,
        method,
        points.reshape(shape),
        primary.reshape(shape),
        deadline.elapsed - start_time,
        lambda: _draw_with_ratios(target, gaussian, ess, rng)[0],
        notes=(APPROXIMATION_NOTE + accuracy,),
        failure_notes=(APPROXIMATION_NOTE,),
        impropriety=fit.impropriety,
        convergence_failures=fit.failures,
        modes=fit.modes,
        mode_distances=[gaussian.compute_mahalanobis_distance(mode.point) for mode in fit.modes],
        pareto_k=pareto_k,
    )


def _resolve_method(method: str, dimensions: int) -> str:
    if method == "vi":
        return "vi-fullrank" if dimensions <= MAX_AUTO_FULL_RANK_DIMENSIONS else "vi-meanfield"
    if method != "vi-meanfield" and dimensions > MAX_FULL_RANK_DIMENSIONS:
        message = f"the model has {dimensions:,} dimensions to fit, which exceeds the `{method}` limit of "
        message += f"{MAX_FULL_RANK_DIMENSIONS:,}; use {{option}} or `method: vi`"
        raise InputError(message, option="method=auto")
    return method


def _fit_at_modes(target: Target, method: str, rng: np.random.Generator, deadline: Deadline) -> _GaussianFit:
    modes, maxima = find_modes(target, rng.spawn(CHAIN_COUNT), deadline)
    gaussian = Gaussian(modes[0].mean, modes[0].scale_factor)
    if impropriety := check_propriety(target, modes, maxima, deadline):
        return _GaussianFit(target, gaussian, impropriety=impropriety)
    if method != "laplace":
        initial_gaussian = gaussian.to_mean_field() if method == "vi-meanfield" else gaussian
        gaussian, has_converged = fit_variational(target, initial_gaussian, rng, deadline)
        return _GaussianFit(target, gaussian, [] if has_converged else [Failure("vi_not_converged")], modes)
    if laplace_fit := fit_laplace(target, modes[0]):
        return _GaussianFit(target, laplace_fit, modes=modes)
    return _GaussianFit(target, gaussian, [Failure("no_smooth_mode")])


def _fit_high_dimensional(target: Target, rng: np.random.Generator, deadline: Deadline) -> _GaussianFit:
    """Fit a mean-field Gaussian without dense matrices, recentring `target` to reduce correlation."""
    gaussian, has_converged = fit_variational(target, _initialise_gaussian(target, rng), rng, deadline)
    for _ in range(MAX_RECENTRINGS):
        points = gaussian.transform_normals(rng.standard_normal((RECENTRING_DRAWS, len(gaussian.mean))))
        is_valid = np.isfinite(evaluate_log_density(target, points)).all()
        if not is_valid or not (recentred := target.recentre(points)):
            break
        target, points = recentred
        initial_gaussian = Gaussian(points.mean(axis=0), points.std(axis=0))
        gaussian, has_converged = fit_variational(target, initial_gaussian, rng, deadline)
    is_searchable = 0 < sum(target.improper_mask) <= MAX_FULL_RANK_DIMENSIONS
    if is_searchable and np.isfinite(evaluate_log_density(target, gaussian.mean)):
        improper_slice = cast(Target, _ImproperSlice(target, gaussian.mean))
        modes, maxima = find_modes(improper_slice, rng.spawn(CHAIN_COUNT), deadline)
        if impropriety := check_propriety(improper_slice, modes, maxima, deadline):
            return _GaussianFit(target, gaussian, impropriety=impropriety)
    return _GaussianFit(target, gaussian, [] if has_converged else [Failure("vi_not_converged")])


def _initialise_gaussian(target: Target, rng: np.random.Generator) -> Gaussian:
    """Return a narrow Gaussian, at a central point if valid: high-density prior draws are in funnels."""
    draws = target.draw_prior(64, rng)
    central_points = np.stack([np.median(draws, axis=0), np.zeros(draws.shape[1])])
    for points in (central_points, draws):
        if np.isfinite(log_densities := evaluate_log_density(target, points)).any():
            return Gaussian(points[log_densities.argmax()], np.full(draws.shape[1], 0.1))
    raise ZeroDensityError(draws)


def _draw_with_ratios(
    target: Target, gaussian: Gaussian, ess: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return draws in the support of `target`, and log importance ratios for at least those draws.

    The ratios are empty if most draws are outside the support.
    """
    dimensions = len(gaussian.mean)
    min_count = math.ceil(min(DIAGNOSTIC_DRAWS, MAX_STORED_VALUES / dimensions) / CHAIN_COUNT)
    stored_count = CHAIN_COUNT * choose_draw_count(ess, min_count)
    required_count = max(stored_count, DIAGNOSTIC_DRAWS)
    block_size = int(np.clip(BLOCK_VALUES / dimensions, 16, required_count))
    points, ratio_blocks, valid_count = np.tile(gaussian.mean, (stored_count, 1)), [], 0
    for _ in range(math.ceil(2 * required_count / block_size)):
        normals = rng.standard_normal((block_size, dimensions))
        proposals = gaussian.transform_normals(normals)
        log_ratios = evaluate_log_density(target, proposals) + np.einsum("nd,nd->n", normals, normals) / 2
        valid_rows = np.flatnonzero(np.isfinite(log_ratios))
        destination = points[valid_count : valid_count + len(valid_rows)]
        destination[:] = proposals[valid_rows[: len(destination)]]
        ratio_blocks.append(log_ratios[valid_rows])
        valid_count += len(valid_rows)
        if valid_count >= required_count:
            return points, np.concatenate(ratio_blocks)
    return points, np.empty(0)


def _estimate_pareto_k(log_ratios: Array) -> float:
    """Estimate the Pareto shape k of the upper tail of `log_ratios`.

    The Pareto fit is scale invariant, so it can find a heavy tail in nearly constant ratios. For those,
    Hill's (1975) estimator, which is relative to the ratios' magnitude, caps the result.
    """
    if not len(log_ratios):
        return math.inf
    pareto_k = float(psis.smooth_log_ratios(log_ratios[:, None])[1][0])
    ratios = np.exp(log_ratios - log_ratios.max())
    if ratios.mean() ** 2 < UNIFORM_ESS_FRACTION * np.mean(ratios**2):
        return pareto_k
    tail = np.sort(log_ratios)[-psis.compute_tail_size(len(ratios)) - 1 :]
    return min(pareto_k, float(np.mean(tail[1:] - tail[0])))


def _describe_accuracy(target: Target, values: Array, log_ratios: Array, pareto_k: float) -> str:
    note = f"; Pareto k is {pareto_k:.2f} (up to 0.5 is good, and up to {psis.MAX_RELIABLE_K} usable)"
    primary = target.primary_parameters
    columns = [i for i, p in enumerate(primary) if not p.is_circular and np.ptp(values[:, i]) > 0]
    if not columns or not pareto_k <= psis.MAX_RELIABLE_K:
        return note
    z_scores = (values[:, columns] - values[:, columns].mean(axis=0)) / values[:, columns].std(axis=0)
    biases = np.abs(np.exp(psis.smooth_log_ratios(log_ratios[:, None])[0][:, 0]) @ z_scores)
    name = primary[columns[biases.argmax()]].name
    return f"{note}; the mean of `{name}` has the largest estimated bias, {biases.max():.2f} sd"


class _ImproperSlice(ConditionalDensity):
    """A target for the mode search, with all but the flat-prior coordinates fixed at `point`."""

    def __init__(self, target: Target, point: Array) -> None:
        super().__init__(target, point, np.flatnonzero(target.improper_mask).tolist())
        self.target = target
        self.coordinate_names = [target.coordinate_names[index] for index in self.free_indices]
        self.improper_mask = [True] * len(self.free_indices)
        self.bounded_mask = [target.bounded_mask[index] for index in self.free_indices]

    def draw_prior(self, count: int, rng: np.random.Generator) -> Array:
        return np.vstack([self.point, self.target.draw_prior(count - 1, rng)])[:, self.free_indices]

    def get_subsampled_density(self) -> DifferentiableDensity:
        return self
