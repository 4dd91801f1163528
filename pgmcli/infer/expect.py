"""Evaluate the `expect` assertions, drawing more samples while Monte Carlo error leaves one undecided."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgmcli.diagnostics import mcmc
from pgmcli.discrete.solver import ImpossibleEvidenceError
from pgmcli.errors import InputError
from pgmcli.expr.graph import Array, count_elements
from pgmcli.expr.ops.arithmetic import mask_log_prob
from pgmcli.failures import Failure
from pgmcli.infer.chains import Chains
from pgmcli.infer.posterior import Expectation
from pgmcli.labels import format_element_names
from pgmcli.model import ModelIR
from pgmcli.model.nodes import ExtraTerm
from pgmcli.model.plates import get_plate_axes
from pgmcli.model.records import Assertion
from pgmcli.rewrite.plan import make_exact_plan
from pgmcli.runtime.budget import Budget
from pgmcli.target.discrete import DiscreteVariables
from pgmcli.target.recovery import Recoverer

DECISION_Z_SCORE = 3  # standard errors between the estimate and the threshold
ROUNDING_TOLERANCE = 1e-12
DRAW_GROWTH_FACTOR = 1.5  # between tests; each repeated test raises the error rate


def evaluate_expectations(
    recoverer: Recoverer, chains: Chains, budget: Budget, rng: np.random.Generator
) -> tuple[Expectation, ...]:
    """Evaluate each assertion. Extra draws are counted and discarded, so `chains` is unchanged."""
    model = recoverer.plan.model
    assertions = model.assertions
    if not assertions:
        return ()
    exact_results = [_evaluate_exactly(a, model) if chains.method == "exact" else None for a in assertions]
    requests = [(assertion.expr, get_plate_axes(assertion.plates)) for assertion in assertions]
    shape = chains.points.shape
    draw_count = shape[0] * shape[1]
    draws = recoverer.draw_outputs(requests, chains.points.reshape(draw_count, shape[2]), rng)
    # A rare event's autocorrelation time is underestimated, so the parameters' maximum is a lower bound.
    max_time = _estimate_autocorrelation_times(chains.primary_draws).max(initial=1)
    times = [np.maximum(_estimate_autocorrelation_times(x.reshape(*shape[:2], -1)), max_time) for x in draws]
    success_counts = [indicators.sum(axis=0) for indicators in draws]
    while True:
        cases = zip(exact_results, assertions, success_counts, times, strict=True)
        expectations = tuple(
            exact or _evaluate_from_counts(assertion, counts, time, draw_count)
            for exact, assertion, counts, time in cases
        )
        outcomes = {expectation.holds for expectation in expectations}
        if budget.deadline.expired or None not in outcomes or False in outcomes:  # one False is decisive
            return expectations
        budget.progress("evaluating expectations", None)
        target_count = DRAW_GROWTH_FACTOR * draw_count
        while draw_count < target_count and not budget.deadline.expired:
            points = chains.draw_more()
            draw_count += len(points)
            for batch in recoverer.draw_batches(requests, points, rng):
                for total, indicators in zip(success_counts, batch, strict=True):
                    total += indicators.sum(axis=0)


def check_undecided(expectations: Sequence[Expectation], timeout: float) -> tuple[Failure, ...]:
    """Return a failure for each undecided expectation, unless another one is false."""
    if any(expectation.holds is False for expectation in expectations):
        return ()
    undecided = (str(expectation) for expectation in expectations if expectation.holds is None)
    return tuple(Failure("undecided_expectation", threshold=timeout, detail=text) for text in undecided)


def _evaluate_exactly(assertion: Assertion, model: ModelIR) -> Expectation | None:
    """Evaluate `assertion` by summing over the states that violate it; return None if intractable."""
    if assertion.plates or not assertion.expr.is_variable:
        return None
    spec = assertion.spec
    violation_term = ExtraTerm("expect", mask_log_prob(~assertion.expr, 0), (), spec.condition.location, ())
    violating_model = replace(model, extra_terms=[*model.extra_terms, violation_term])
    try:
        full, violating = (DiscreteVariables(make_exact_plan(m)) for m in (model, violating_model))
        if not violating.is_tractable:
            return None
        probability = -math.expm1(violating.solver.compute_log_z() - full.solver.compute_log_z())
    except InputError:  # the condition's table exceeds the size limit
        return None
    except ImpossibleEvidenceError:
        probability = 1.0
    is_satisfied = probability >= spec.probability - ROUNDING_TOLERANCE * (spec.probability < 1)
    return Expectation(spec.text, spec.probability, probability, 0.0, is_satisfied)


def _estimate_autocorrelation_times(draws: Array) -> Array:
    """Return the autocorrelation time of each element of `draws`, `[chain, draw, element]`."""
    ess = mcmc.compute_ess(np.moveaxis(draws, 2, 0))
    return np.nan_to_num(draws.shape[0] * draws.shape[1] / ess, nan=1)


def _evaluate_from_counts(assertion: Assertion, counts: Array, times: Array, draw_count: int) -> Expectation:
    """Evaluate `assertion` at its worst element, from success `counts` and autocorrelation `times`."""
    threshold, probabilities = assertion.spec.probability, counts / draw_count
    is_random = assertion.expr.is_variable
    # Identical draws have zero sample variance, so the variance at the threshold is a lower bound.
    variances = np.maximum(probabilities * (1 - probabilities), threshold * (1 - threshold)) * is_random
    standard_errors = np.sqrt(variances * times / draw_count)
    margins = DECISION_Z_SCORE * standard_errors
    false_mask = (probabilities + margins < threshold) | ((threshold == 1) & (probabilities < 1))
    true_mask = probabilities - margins >= threshold
    index = int(np.lexsort((probabilities, true_mask, ~false_mask))[0])
    element = ""
    if count_elements(get_plate_axes(assertion.plates)) > 1:
        (element,) = format_element_names("", [plate.labels for plate in assertion.plates], np.array([index]))
    error = float(max(standard_errors[index], is_random * times[index] / draw_count))  # positive if random
    holds = False if false_mask[index] else True if true_mask[index] else None
    return Expectation(assertion.spec.text, threshold, float(probabilities[index]), error, holds, element)
