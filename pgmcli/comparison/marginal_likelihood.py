"""Computes the log evidence, exactly if nothing is sampled, else by bridge sampling (Meng and Wong 1996)."""

import math
from dataclasses import dataclass

import numpy as np

from pgmcli.comparison.loo import Draws, estimate_mean_variance, require_draws
from pgmcli.errors import format_names
from pgmcli.expr.graph import Array, broadcast_axes
from pgmcli.frontend.declarations.markov_fields import compute_constant_normalisers
from pgmcli.infer.log_likelihood import NoScoreError
from pgmcli.infer.mcmc.student_mixture import StudentMixture
from pgmcli.model import ModelIR
from pgmcli.rewrite import Plan
from pgmcli.target.centring import recentre_plan
from pgmcli.target.compiled import CompiledDensity
from pgmcli.target.discrete import DiscreteVariables
from pgmcli.target.evaluator import BatchEvaluator, pack_values

DEGREES_OF_FREEDOM = 30.0
MAX_COMPONENTS, EM_STEPS = 6, 20
MIN_DRAWS_PER_PARAMETER = 40  # with fewer, additional mixture components overfit
MAX_TRAINING_POINTS = 4000
MIN_DRAWS_PER_DIMENSION = 4
MAX_PROPOSAL_DRAWS, PROPOSAL_NANOSECONDS = 100_000, 5e8
MAX_ITERATIONS, TOLERANCE = 1000, 1e-8


@dataclass(frozen=True)
class LogEvidence:
    value: float
    error: float  # the standard error; 0 if `value` is exact


def compute_log_normaliser(model: ModelIR) -> float:
    """Return the constant that normalises the joint when added to the plan's log density."""
    if names := [n.name for n in model.random_nodes if not n.dist.is_proper and not n.is_field_member]:
        raise NoScoreError(f"the prior of {format_names(names)} is improper; specify a proper prior")
    for node in model.random_nodes:
        if node.ordered_axis and any(node.ordered_axis in x.axes for x in node.dist.get_arguments()):
            message = f"`{node.name}` is ordered, with non-identical priors whose normaliser is unknown"
            raise NoScoreError(message)
    normalised_fields = [field for field in model.markov_fields if field.prior_field or field.normaliser]
    normalised_names = {term.name for field in normalised_fields for term in field.terms}
    if names := [name for name in model.spec.factors if name not in normalised_names]:
        raise NoScoreError(f"with the factor {format_names(names)}, the joint density is not normalised")
    terms, unavailable_normalisers = compute_constant_normalisers(model.markov_fields)
    if unavailable_normalisers:
        raise NoScoreError(unavailable_normalisers[0])
    return sum(terms.values())


def estimate_log_integral(plan: Plan, draws: Draws, jobs: int, rng: np.random.Generator) -> LogEvidence:
    """Estimate the log integral of the density of `plan` from `draws`."""
    if not plan.dimension_count:
        density = CompiledDensity(plan.free_variables, plan.factors, jobs)
        return LogEvidence(float(density.log_density(np.empty((1, 0)))[0]), 0.0)
    if plan.method == "exact":
        return LogEvidence(DiscreteVariables(plan).solver.compute_log_z(), 0.0)
    if plan.method:
        raise NoScoreError(
            "the discrete nodes were sampled by Gibbs sweeps, but bridge sampling requires continuous nodes"
        )
    points = unconstrain_draws(plan, draws, jobs, rng)
    chain_count, draw_count, dimension = points.shape
    total_draws, min_draws = chain_count * draw_count, MIN_DRAWS_PER_DIMENSION * dimension
    if total_draws < min_draws:
        raise NoScoreError(f"{dimension:,} dimensions require {min_draws:,} draws, not {total_draws:,}")
    if boundary_count := np.count_nonzero(~np.isfinite(points).all(axis=2)):
        raise NoScoreError(f"{boundary_count:,} of {total_draws:,} draws are on the boundary of the support")
    if recentring := recentre_plan(plan, points.reshape(-1, dimension)):
        plan, points = recentring[0], recentring[1].reshape(points.shape)
    density = CompiledDensity(plan.free_variables, plan.factors, jobs)
    # Evaluating the proposal on its training draws would bias the estimate.
    proposal = _fit_proposal(points[:, : draw_count // 2].reshape(-1, dimension), rng)
    held_out_points = points[:, draw_count // 2 :].reshape(-1, dimension)
    max_draws = int(PROPOSAL_NANOSECONDS / (density.cost + proposal.cost))
    proposal_points = proposal.draw_points(max(len(held_out_points), min(MAX_PROPOSAL_DRAWS, max_draws)), rng)
    posterior_log_ratios = density.log_density(held_out_points) - proposal.log_density(held_out_points)
    proposal_log_ratios = density.log_density(proposal_points) - proposal.log_density(proposal_points)
    if invalid_count := np.count_nonzero(~np.isfinite(posterior_log_ratios)):
        raise NoScoreError(f"the model has zero density at {invalid_count:,} of the stored draws")
    if not np.isfinite(proposal_log_ratios).any():
        raise NoScoreError(f"the posterior density is zero at all {len(proposal_points):,} proposal draws")
    return estimate_by_bridge_sampling(posterior_log_ratios.reshape(chain_count, -1), proposal_log_ratios)


def unconstrain_draws(plan: Plan, draws: Draws, jobs: int, rng: np.random.Generator) -> Array:
    """Return `draws` in the unconstrained coordinates of `plan`, as `[chain, draw, coordinate]`."""
    require_draws(plan.model, set(plan.graph.latents), draws)
    chain_count, draw_count = next(iter(draws.values())).shape[:2]
    values = {variable: array.reshape(-1, *array.shape[2:]) for variable, array in draws.items()}
    unconstrained_values, evaluate_exprs = {}, BatchEvaluator(plan.ranges, jobs)
    for parameter in plan.sampled_nodes:
        node_values = values[parameter.variable]
        if parameter.node.dist.is_discrete:  # dequantise: sampled as a real, uniform on a unit interval
            node_values = node_values + rng.uniform(-0.5, 0.5, node_values.shape)
        with np.errstate(all="ignore"):
            (inverse,) = evaluate_exprs([parameter.inverse], values | {parameter.variable: node_values})
        variable = parameter.free_variable
        unconstrained_values[variable] = broadcast_axes(inverse, parameter.inverse.axes, variable.axes)
    points = pack_values(plan.free_variables, unconstrained_values, chain_count * draw_count)
    return points.reshape(chain_count, draw_count, plan.dimension_count)


def estimate_by_bridge_sampling(posterior_log_ratios: Array, proposal_log_ratios: Array) -> LogEvidence:
    """Estimate the log evidence from the log ratios of the target density to the proposal density.

    `posterior_log_ratios` is `[chain, draw]`, and `proposal_log_ratios` is at draws from the proposal. The
    standard error follows Frühwirth-Schnatter (2004).
    """
    estimate = float(np.median(posterior_log_ratios))
    ess: float = posterior_log_ratios.size
    if ratio_variance := posterior_log_ratios.var():
        ess = ratio_variance / estimate_mean_variance(posterior_log_ratios)
    log_odds = math.log(ess / len(proposal_log_ratios))
    for _ in range(MAX_ITERATIONS):
        numerator_terms = np.exp(-np.logaddexp(log_odds, estimate - proposal_log_ratios))
        denominator_terms = np.exp(-np.logaddexp(log_odds + posterior_log_ratios - estimate, 0))
        step = math.log(max(numerator_terms.mean(), 1e-300) / denominator_terms.mean())
        estimate += step
        if abs(step) < TOLERANCE:
            break
    variance = numerator_terms.var() / len(numerator_terms) / numerator_terms.mean() ** 2
    variance += estimate_mean_variance(denominator_terms) / denominator_terms.mean() ** 2
    return LogEvidence(estimate, math.sqrt(variance + step**2))


def _fit_proposal(points: Array, rng: np.random.Generator) -> StudentMixture:
    points = points[:: -(-len(points) // MAX_TRAINING_POINTS)]
    point_count, dimension = points.shape
    min_points = MIN_DRAWS_PER_PARAMETER * dimension * (dimension + 1)  # per component
    count = min(MAX_COMPONENTS, max(1, point_count // min_points))
    means = points[rng.choice(point_count, count, replace=False)] if count > 1 else points.mean(axis=0)
    # With few draws per dimension, sample correlations are mostly noise, so shrink them.
    covariance = np.atleast_2d(np.cov(points.T))
    shrinkage = dimension / (dimension + point_count / 10) if point_count < 20 * dimension else 1e-12
    covariance += shrinkage * (np.diag(np.diag(covariance)) - covariance)
    weights, degrees = np.full(count, 1 / count), np.full(count, DEGREES_OF_FREEDOM)
    scale_factors = np.tile(np.linalg.cholesky(covariance), (count, 1, 1))
    mixture = StudentMixture(weights, means.reshape(count, dimension), scale_factors, degrees)
    for _ in range(EM_STEPS if count > 1 else 0):
        mixture = mixture.run_em_step(points, np.ones(point_count))
    return mixture
