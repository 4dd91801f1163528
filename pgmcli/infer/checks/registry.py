"""The ordered list of checks that the result of every inference method passes through."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains
from pgmcli.infer.checks import convergence, underflow, unexplored_mass
from pgmcli.runtime.budget import Budget

# A "sampler" check runs on each sampler's result, and its failure triggers the fallback, if there is one.
# A "model" check runs once, on the final result, since another sampler would not fix its failure.
CheckScope = Literal["sampler", "model"]


class Check(NamedTuple):
    scope: CheckScope
    find_failures: Callable[[Chains, Budget, np.random.Generator], Iterable[Failure | None]]
    applies: Callable[[Chains], bool] = lambda chains: True  # `chains.failures` are those of earlier checks


def _is_proper(chains: Chains) -> bool:
    return not chains.impropriety


def _has_passed(chains: Chains) -> bool:
    return not chains.failures


CHECKS = (
    Check("sampler", lambda chains, *_: [chains.impropriety]),
    Check("sampler", unexplored_mass.check_missed_regions, lambda c: c.method == "emcee" and _is_proper(c)),
    Check("sampler", lambda chains, *_: chains.convergence_failures, _is_proper),
    Check("sampler", unexplored_mass.check_uncovered_modes, lambda c: bool(c.mode_distances)),
    Check("sampler", unexplored_mass.check_pareto_k, lambda c: c.pareto_k is not None and _has_passed(c)),
    Check("sampler", convergence.check_finite_draws, _has_passed),
    Check("sampler", unexplored_mass.check_missed_tails, lambda c: c.method == "nuts" and _has_passed(c)),
    Check("model", unexplored_mass.check_missed_modes, _has_passed),
    Check("model", underflow.check_underflow, _has_passed),
    Check("model", lambda chains, *_: [rule.failure for rule in chains.inaccurate_rules]),
)


def run_checks(chains: Chains, scope: CheckScope, budget: Budget, rng: np.random.Generator) -> Chains:
    """Return `chains` with the failures of the applicable checks in `scope` appended."""
    for check in CHECKS:
        if check.scope == scope and check.applies(chains):
            failures = filter(None, check.find_failures(chains, budget, rng))
            chains = replace(chains, failures=(*chains.failures, *failures))
    return chains
