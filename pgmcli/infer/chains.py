"""The result of every inference method: its draws, and the inputs of the checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from pgmcli.expr.graph import Array, Expr
from pgmcli.failures import Failure
from pgmcli.model.quadrature_error import Approximation
from pgmcli.native.python_subset.types import Ints
from pgmcli.optimise.multistart.modes import Mode
from pgmcli.target.draws import SampleStats
from pgmcli.target.protocols import Target

CHAIN_COUNT = 4  # NUTS and Gibbs run more
DRAWS_PER_ESS = 1.2  # a margin for the estimation error of the ESS


@dataclass(frozen=True)
class DiscretePosterior:
    """The marginals, MAP assignment and log partition function from a discrete inference method."""

    marginals: Mapping[Expr, Array]  # [element, state], in the order of the node's plates
    map_assignment: Mapping[str, Ints]
    log_z: float | None = None
    log_z_error: float | None = None


@dataclass(frozen=True)
class Chains:
    """The draws after warm-up. Each chain concatenates `walker_count` sequences of equal length."""

    target: Target  # defines the coordinates of `points`
    method: str  # emcee, nuts, gibbs, exact, direct or an approximation
    points: Array  # [chain, draw, coordinate]; if discrete, possibly thinned and of a narrower dtype
    primary_draws: Array  # [chain, draw, primary parameter]
    sample_seconds: float
    draw_more: Callable[[], Array]  # returns additional points, `[draw, coordinate]`
    walker_count: int = 1
    sample_stats: SampleStats = field(default_factory=dict)  # `[chain, draw]`, for the draws of `points`
    discrete_posterior: DiscretePosterior | None = None
    notes: tuple[str, ...] = ()
    failure_notes: tuple[str, ...] | None = None  # if set, they replace `notes` when a check fails
    run_fallback: Callable[[], Chains] | None = None  # runs another sampler, if these chains fail
    failures: tuple[Failure, ...] = ()  # set only by `run_checks`

    # The inputs of the checks.
    impropriety: Failure | None = None  # found before or during warm-up, which it shortens
    convergence_failures: Sequence[Failure] = ()  # of the sampling loop or the fit, when it stopped
    modes: Sequence[Mode] = ()  # by decreasing mass
    missed_regions: Sequence[Mode] = ()  # mass that no proposal covers
    log_evidence: float | None = None  # an importance sampling estimate, to compare with `modes`
    mode_distances: Sequence[float] = ()  # Mahalanobis distances of `modes` from an approximation
    pareto_k: float | None = None  # of an approximation's importance ratios
    inaccurate_rules: Sequence[Approximation] = ()  # quadrature rules that could not be refined


def choose_draw_count(ess: float, min_count: int, chain_count: int = CHAIN_COUNT) -> int:
    """Return the number of independent draws per chain that reaches `ess`, and at least `min_count`."""
    return max(min_count, math.ceil(DRAWS_PER_ESS * ess / chain_count))
