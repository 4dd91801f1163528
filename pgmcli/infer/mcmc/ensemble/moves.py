"""Metropolis updates, vectorised over a population of points, and the emcee moves that apply them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from emcee import State
from emcee.model import Model
from emcee.moves import Move
from numpy.random import Generator

from pgmcli.diagnostics.mcmc import NumericArray
from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.hmc import integrate_leapfrog
from pgmcli.infer.mcmc.student_mixture import StudentMixture
from pgmcli.optimise.multistart.batched_newton import evaluate_log_density
from pgmcli.target.protocols import DifferentiableDensity

BATCH_POINTS = 1 << 14
LEAPFROG_STEPS = 8
MAX_LOCAL_METRIC_DIMENSIONS = 64  # above this, a scale factor per point takes too much memory


class Population(NamedTuple):
    points: Array
    log_densities: Array

    def select_rows(self, rows: NumericArray) -> Population:
        return Population(self.points[rows], self.log_densities[rows])

    def differs_from(self, previous: Population) -> NumericArray:
        return (self.points != previous.points).any(axis=1)

    @classmethod
    def concatenate(cls, *populations: Population) -> Population:
        points, log_densities = zip(*populations, strict=True)
        return cls(np.vstack(points), np.hstack(log_densities))


def apply_de_move(log_density: Callable[[Array], Array], walkers: Population, rng: Generator) -> Population:
    """Apply differential evolution (ter Braak 2006) to each half of `walkers`, given the other.

    The step scale varies widely, since the points may be much further apart than the local scale.
    """
    points, log_densities = walkers.points.copy(), walkers.log_densities.copy()
    point_count, dimensions = points.shape
    half_size = point_count // 2
    halves = rng.permutation(point_count).reshape(2, half_size)
    uniforms = rng.random((4, 2, half_size))
    first_partners = (uniforms[0] * half_size).astype(int)
    second_partners = (first_partners + 1 + (uniforms[1] * (half_size - 1)).astype(int)) % half_size
    gammas = 2.38 / np.sqrt(2 * dimensions) * np.exp(0.2 - 4 * uniforms[2] ** 4)
    log_uniforms = np.log(uniforms[3])
    for half, (active_rows, complement_rows) in enumerate((halves, halves[::-1])):
        first, second = complement_rows[first_partners[half]], complement_rows[second_partners[half]]
        differences = points.take(first, axis=0) - points.take(second, axis=0)
        proposals = points.take(active_rows, axis=0) + gammas[half, :, None] * differences
        proposal_log_densities = log_density(proposals)
        accepted_mask = proposal_log_densities - log_densities[active_rows] > log_uniforms[half]
        points[active_rows[accepted_mask]] = proposals[accepted_mask]
        log_densities[active_rows[accepted_mask]] = proposal_log_densities[accepted_mask]
    return Population(points, log_densities)


def apply_hmc_move(
    density: DifferentiableDensity,
    walkers: Population,
    metrics: StudentMixture,
    step_size: float,
    rng: Generator,
) -> Population:
    """Apply one HMC transition (Neal 2011) to each point, with a nearby component of `metrics` as metric.

    Some points use a much smaller step than `step_size`, to enter regions narrower than any component.
    """
    point_count, dimensions = walkers.points.shape
    if dimensions > MAX_LOCAL_METRIC_DIMENSIONS:
        metrics = metrics.select_dominant_component()
    rows = np.arange(point_count)
    log_probabilities = metrics.compute_log_responsibilities(walkers.points)
    components = (log_probabilities + rng.gumbel(size=log_probabilities.shape)).argmax(axis=0)
    scale_factors = metrics.scale_factors[components] if len(metrics) > 1 else metrics.scale_factors[0]
    step_sizes = step_size * np.exp(0.3 - 3 * rng.random((point_count, 1)) ** 3)
    momenta = rng.standard_normal((point_count, dimensions))
    points, _, kinetic_decrease = integrate_leapfrog(
        density.compute_gradient, walkers.points, momenta, scale_factors, step_sizes, LEAPFROG_STEPS
    )
    log_densities = evaluate_log_density(density, points)
    log_ratio = log_densities - walkers.log_densities + kinetic_decrease
    # The Hastings correction for the choice of component.
    reverse_log_probabilities = metrics.compute_log_responsibilities(points)
    log_ratio += reverse_log_probabilities[components, rows] - log_probabilities[components, rows]
    accepted_mask = log_ratio > -rng.standard_exponential(point_count)
    points = np.where(accepted_mask[:, None], points, walkers.points)
    return Population(points, np.where(accepted_mask, log_densities, walkers.log_densities))


class IndependenceMove(Move):
    """A Metropolis-Hastings move whose proposal is independent of the walkers (Tierney 1994).

    The proposals for many steps are therefore drawn and evaluated in one batch.
    """

    checkpointed = ("rng", "_pending_steps")

    def __init__(self, proposal: StudentMixture, rng: Generator) -> None:
        self.proposal, self.rng = proposal, rng
        self.expected_steps = 1  # sets the size of the next batch
        self._pending_steps: list[tuple[Array, Array, Array, Array]] = []  # in reverse order
        self._coords: Array | None = None  # cache key of `_log_weights`; moves never write in place
        self._log_weights = np.empty(0)

    def propose(self, model: Model, state: State) -> tuple[State, NumericArray]:
        if state.coords is not self._coords:
            self._log_weights = state.log_prob - self.proposal.log_density(state.coords)
        self._pending_steps = self._pending_steps or self._draw_batch(model, len(state.coords))
        points, log_densities, log_weights, thresholds = self._pending_steps.pop()
        accepted_mask = thresholds > self._log_weights
        self._log_weights = np.where(accepted_mask, log_weights, self._log_weights)
        self._coords = np.where(accepted_mask[:, None], points, state.coords)
        return State(self._coords, np.where(accepted_mask, log_densities, state.log_prob)), accepted_mask

    def _draw_batch(self, model: Model, walker_count: int) -> list[tuple[Array, Array, Array, Array]]:
        step_count = max(1, min(self.expected_steps, BATCH_POINTS // walker_count))
        self.expected_steps -= step_count
        points = self.proposal.draw_points(step_count * walker_count, self.rng)
        log_densities = model.log_prob_fn(points).reshape(step_count, walker_count)
        log_weights = log_densities - self.proposal.log_density(points).reshape(step_count, walker_count)
        thresholds = log_weights + self.rng.standard_exponential((step_count, walker_count))
        step_points = points.reshape(step_count, walker_count, -1)
        return list(zip(step_points, log_densities, log_weights, thresholds, strict=True))[::-1]


class LocalMove(Move):
    """A local move, which lets walkers leave regions where the proposal density is low."""

    def __init__(self, transition: Callable[[Population], Population]) -> None:
        self.transition = transition

    def propose(self, model: Model, state: State) -> tuple[State, NumericArray]:
        population = Population(state.coords, state.log_prob)
        updated_population = self.transition(population)
        return State(*updated_population), updated_population.differs_from(population)
