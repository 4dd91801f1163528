"""Check the convergence of a set of chains, independently of the sampler."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from pgmcli.diagnostics import mcmc
from pgmcli.errors import LOG_DENSITY
from pgmcli.expr.graph import Array, Mask
from pgmcli.failures import Failure
from pgmcli.infer import summary
from pgmcli.infer.chains import Chains
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.threads import Mapper
from pgmcli.target.draws import NodeDraws, SampleStats
from pgmcli.target.protocols import Target

MAX_PRIMARY_R_HAT = 1.01
TAIL_ESS_FRACTION = 0.4
MAX_COORDINATE_R_HAT = 1.05
MIN_COORDINATE_ESS = 100
MIN_AUTOCORRELATION_TIMES = 20  # per walker
MAX_DRIFT_Z_SCORE = 4.5
DRIFT_COORDINATES = 100
MAX_REPEAT_VARIANCE = 0.04  # fraction of a parameter's variance in one run of repeated draws
LONG_REPEAT_STEPS, LONG_REPEAT_ESS = 8, 3  # a long run exceeds both, in steps and effective draws


@dataclass(frozen=True)
class ChainDraws:
    """Draws with axes `[element, chain, walker, step]`. A non-ensemble sampler has one walker."""

    coordinates: Array  # the last element is the log density
    primary: Array
    sample_stats: SampleStats = field(default_factory=dict)  # `[chain, walker, step]`


def check_convergence(target: Target, draws: ChainDraws, ess: float, mapper: Mapper = map) -> list[Failure]:
    """Return the checks that `draws` fail at the target `ess`, worst first. A NaN diagnostic fails."""
    with np.errstate(all="ignore"):
        failures = list(_check_primary_draws(target, draws.primary, ess, mapper))
        failures += _check_coordinates(target, draws.coordinates, mapper)
    return sorted(failures, key=lambda failure: -failure.length_ratio)


def check_finite_draws(chains: Chains, budget: Budget, rng: np.random.Generator) -> Iterator[Failure]:
    return _check_finite_draws(chains.target, np.isfinite(chains.primary_draws).all(axis=(0, 1)))


def _check_finite_draws(target: Target, finite_mask: Mask) -> Iterator[Failure]:
    if names := tuple(parameter.name for parameter in compress(target.primary_parameters, ~finite_mask)):
        yield Failure("non_finite_draws", names)


def _check_primary_draws(target: Target, draws: Array, ess: float, mapper: Mapper) -> Iterator[Failure]:
    if not len(draws):
        return
    chains = draws.reshape(*draws.shape[:2], -1)
    names = np.array([parameter.name for parameter in target.primary_parameters])
    finite_mask = np.isfinite(chains).all(axis=(1, 2))
    yield from _check_finite_draws(target, finite_mask)
    if (circular_mask := np.array([parameter.is_circular for parameter in target.primary_parameters])).any():
        chains = chains.copy()  # wrap angles about their circular mean, as in the output
        angles = NodeDraws("", (), (), np.moveaxis(chains[circular_mask], 0, -1), is_circular=True)
        chains[circular_mask] = np.moveaxis(summary.get_reported_draws(angles), -1, 0)
    diagnostics = mcmc.compute_diagnostics(chains, mapper)
    checked_mask = finite_mask & ~diagnostics.is_constant
    discrete_mask = np.array([parameter.is_discrete for parameter in target.primary_parameters])
    names, discrete_mask = names[checked_mask], discrete_mask[checked_mask]
    bulk_ess = np.where(discrete_mask, diagnostics.ess_mean[checked_mask], diagnostics.ess_bulk[checked_mask])
    yield from _check_r_hat("r_hat", names, diagnostics.r_hat[checked_mask], MAX_PRIMARY_R_HAT)
    yield from _check_minimum("low_ess", names, bulk_ess, ess)
    names, tail_ess = names[~discrete_mask], diagnostics.ess_tail[checked_mask][~discrete_mask]
    yield from _check_minimum("low_tail_ess", names, tail_ess, TAIL_ESS_FRACTION * ess)
    continuous_chains = chains[checked_mask][~discrete_mask]
    fractions = np.array([_compute_repeat_variance(row.ravel(), ess) for row in continuous_chains])
    ratios = np.where(fractions > MAX_REPEAT_VARIANCE, np.minimum(fractions / MAX_REPEAT_VARIANCE, 3), 0)
    yield from _report_failure("stuck_in_tail", names, fractions, MAX_REPEAT_VARIANCE, ratios)


def _compute_repeat_variance(draws: Array, ess: float) -> float:
    """Return the largest variance fraction in one long run of equal `draws`; rank statistics miss it."""
    (starts,) = np.nonzero(np.diff(draws, prepend=np.nan))
    lengths = np.diff(starts, append=len(draws))
    long_mask = lengths > max(LONG_REPEAT_STEPS, LONG_REPEAT_ESS * len(draws) / ess)
    if not long_mask.any() or len(np.unique(draws[starts[long_mask]])) < long_mask.sum():
        return 0.0  # a recurring value is an atom
    z_scores = (draws[starts[long_mask]] - draws.mean()) / draws.std()
    return float((lengths[long_mask] * z_scores**2).max() / len(draws))


def _check_coordinates(target: Target, draws: Array, mapper: Mapper) -> Iterator[Failure]:
    _, chain_count, walker_count, step_count = draws.shape
    names = np.array([*target.coordinate_names, LOG_DENSITY])
    if np.ptp(draws[-1]) <= 1e-12 * (1 + np.abs(draws[-1, 0, 0, 0])):  # constant up to rounding error
        names, draws = names[:-1], draws[:-1]
    if not len(names):
        return
    diagnostics = mcmc.map_blocks(mcmc.compute_ensemble_diagnostics, draws, mapper)
    r_hat, ess, walker_r_hat, autocorrelation_times, drift = diagnostics
    drift = np.abs(drift)
    yield from _check_r_hat("r_hat", names, r_hat, MAX_COORDINATE_R_HAT)
    yield from _check_minimum("low_ess", names, ess, MIN_COORDINATE_ESS)
    if walker_count > 1:
        yield from _check_r_hat("walker_r_hat", names, walker_r_hat, MAX_COORDINATE_R_HAT)
        run_lengths = step_count / autocorrelation_times
        yield from _check_minimum("short_run", names, run_lengths, MIN_AUTOCORRELATION_TIMES)

    # Correct the limit for multiple comparisons.
    limit = math.sqrt(MAX_DRIFT_Z_SCORE**2 + 2 * math.log(max(1, len(names) / DRIFT_COORDINATES)))
    yield from _report_failure("drift", names, drift, limit, np.where(drift <= limit, 0, 1.5))
    last_half = draws[0, ..., step_count // 2 :]
    if stuck_count := int((last_half == last_half[..., :1]).all(axis=2).sum()):
        total = f"{chain_count * walker_count} {'walkers' if walker_count > 1 else 'chains'}"
        yield Failure("stuck_walkers", value=stuck_count, detail=total, length_ratio=2)


def _check_r_hat(code: str, names: Array, r_hat: Array, limit: float) -> Iterator[Failure]:
    length_ratios = np.where(r_hat <= limit, 0, (r_hat**2 - 1) / (limit**2 - 1))
    return _report_failure(code, names, r_hat, limit, length_ratios)


def _check_minimum(code: str, names: Array, counts: Array, minimum: float) -> Iterator[Failure]:
    length_ratios = np.where(counts >= minimum, 0, minimum / counts)
    return _report_failure(code, names, np.floor(counts), minimum, length_ratios)


def _report_failure(code: str, names: Array, values: Array, limit: float, ratios: Array) -> Iterator[Failure]:
    """Yield one failure for all `names` with nonzero length `ratios`, with the worst of `values`."""
    ratios = np.nan_to_num(ratios, nan=10, posinf=10)  # the chain is too short or constant
    order = np.argsort(-ratios, kind="stable")[: np.count_nonzero(ratios)]
    if order.size:
        value, length_ratio = float(values[order[0]]), float(ratios[order[0]])
        yield Failure(code, tuple(names[order].tolist()), value, limit, length_ratio=length_ratio)
