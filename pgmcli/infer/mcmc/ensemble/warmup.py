"""Warm up emcee: find the modes, adapt a proposal for each chain, and check for uncovered mass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.infer.chains import CHAIN_COUNT
from pgmcli.infer.checks.propriety import check_propriety
from pgmcli.infer.mcmc.ensemble.adaptation import MAX_AUTOCORRELATION_TIME, ProposalAdapter, ProposalFit
from pgmcli.infer.mcmc.ensemble.coverage import check_coverage
from pgmcli.optimise.multistart.modes import Mode, find_modes, select_significant_modes
from pgmcli.runtime.budget import Budget
from pgmcli.runtime.threads import Mapper
from pgmcli.target.protocols import Target

MAX_COVERAGE_CHECKS = 4
MIN_INITIAL_ACCEPTANCE = 0.2  # of the proposal at the mode
MAX_REFIT_DIMENSIONS = 16  # above this, refitting does not cover the tails where walkers get stuck


class PoorMixingError(Exception):
    """The posterior is unimodal, and the proposals fit its shape poorly."""

    def __init__(self, modes: Sequence[Mode]) -> None:
        super().__init__("the emcee proposals fit the unimodal posterior too poorly for the walkers to mix")
        self.modes = modes


@dataclass(frozen=True)
class WarmupResult:
    modes: Sequence[Mode]  # by decreasing mass
    fits: Sequence[ProposalFit]  # one for each chain
    impropriety: Failure | None = None
    local_gaussians: Sequence[Mode] = ()  # mass that coverage checks found away from the modes
    missed_regions: Sequence[Mode] = ()  # found by the last check, and covered by no proposal

    @property
    def regions(self) -> list[Mode]:
        return [*self.modes, *self.local_gaussians]

    @property
    def acceptance(self) -> float:
        return float(np.mean([fit.acceptance for fit in self.fits]))

    @property
    def autocorrelation_time(self) -> float:
        """The predicted number of evaluations per effective draw, averaged over the chains."""
        return float(np.mean([fit.autocorrelation_time for fit in self.fits]))


class EmceeWarmup:
    """The warm-up of all chains, which share only the regions where mass was found."""

    checkpointed = ("target", "rng", "adapters")

    def __init__(self, target: Target, budget: Budget, rng: Generator) -> None:
        self.target, self.budget = target, budget
        self.deadline, self.progress = budget.deadline, budget.progress
        # The GIL serialises the threads when the proposal is small and the density is cheap.
        self.mapper: Mapper = budget.mapper if len(target.coordinate_names) >= 8 or target.cost > 1e5 else map
        self.rng = rng
        chain_ess, chain_rngs = budget.ess / CHAIN_COUNT, rng.spawn(CHAIN_COUNT)
        self.adapters = [ProposalAdapter(target, chain_ess, child, self.deadline) for child in chain_rngs]

    def tune_proposals(self, fail_fast: bool = False) -> WarmupResult:
        """Adapt the proposals. If `fail_fast`, raise `PoorMixingError` instead of a long adaptation."""
        self.progress("finding modes", None)
        modes, maxima = find_modes(self.target, [adapter.rng for adapter in self.adapters], self.deadline)
        impropriety = check_propriety(self.target, modes, maxima, self.deadline)
        stage = self.budget.open_stage(self, [self.budget.ess, maxima.points])
        return stage.run_once(lambda: self._adapt_proposals(modes, impropriety, fail_fast))

    def _adapt_proposals(
        self, modes: Sequence[Mode], impropriety: Failure | None, fail_fast: bool
    ) -> WarmupResult:
        initial_fits = list(self.mapper(lambda adapter: adapter.fit_initial_proposal(modes), self.adapters))
        tuning = WarmupResult(modes, initial_fits, impropriety)
        if impropriety:
            return tuning
        self.progress("tuning", None)
        is_high_dimensional = len(self.target.coordinate_names) > MAX_REFIT_DIMENSIONS
        is_slow_mixing = is_high_dimensional and tuning.autocorrelation_time > MAX_AUTOCORRELATION_TIME
        mixes_poorly = tuning.acceptance < MIN_INITIAL_ACCEPTANCE or is_slow_mixing
        if fail_fast and mixes_poorly and len(select_significant_modes(modes)) == 1:
            coverage = check_coverage(self.target, modes, initial_fits, self.rng, self.deadline)
            significant_modes = select_significant_modes(coverage.modes)
            if len(significant_modes) == 1:
                raise PoorMixingError(significant_modes)
        fits = self._map_chains(lambda i: self.adapters[i].adapt_proposal(initial_fits[i], modes))
        return self._ensure_coverage(WarmupResult(modes, fits))

    def retune_proposals(self, tuning: WarmupResult, points: Array) -> WarmupResult:
        """Refit each chain's proposal to its draws in `points`, `[chain, draw, coordinate]`."""
        self.progress("tuning", None)

        def refit_chain(chain: int) -> ProposalFit:
            return self.adapters[chain].refit_to_draws(tuning.fits[chain], tuning.regions, points[chain])

        stage = self.budget.open_stage(self, [points])

        def refit_chains() -> WarmupResult:
            return self._ensure_coverage(replace(tuning, fits=self._map_chains(refit_chain)))

        return stage.run_once(refit_chains)

    def _ensure_coverage(self, tuning: WarmupResult) -> WarmupResult:
        for remaining_checks in reversed(range(MAX_COVERAGE_CHECKS)):
            coverage = check_coverage(self.target, tuning.modes, tuning.fits, self.rng, self.deadline)
            regions = [*coverage.missed_modes, *coverage.local_gaussians]
            if not regions or not remaining_checks or self.deadline.expired:
                break
            local_gaussians = [*tuning.local_gaussians, *coverage.local_gaussians]
            tuning = replace(tuning, modes=coverage.modes, local_gaussians=local_gaussians)
            tuning = self._cover_regions(tuning, regions)
        return replace(tuning, missed_regions=[*coverage.missed_modes, *coverage.missed_gaussians])

    def _map_chains(self, fit_chain: Callable[[int], ProposalFit]) -> list[ProposalFit]:
        return list(self.mapper(fit_chain, range(CHAIN_COUNT)))

    def _cover_regions(self, tuning: WarmupResult, modes: Sequence[Mode]) -> WarmupResult:
        fits = self._map_chains(lambda i: self.adapters[i].add_regions(tuning.fits[i], tuning.regions, modes))
        return replace(tuning, fits=fits)
