"""Compares native code with NumPy, and the plan with the unreduced model, on random models.

Set PGM_SEEDS=100:5000 to test more seeds.
"""

import itertools
import math
import os

import numpy as np
import pytest
from random_models import generate_model
from scipy import special

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import broadcast_axes, find_inputs, get_shape, to_expr
from pgmcli.expr.ops.arithmetic import add_all, equal, log, where
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.rewrite import make_plan
from pgmcli.rewrite.marginalise.barren import BarrenStep
from pgmcli.rewrite.marginalise.conjugate import ConjugateStep
from pgmcli.rewrite.marginalise.linear_weights import LinearWeightStep
from pgmcli.target.compiled import CompiledDensity
from pgmcli.target.evaluator import pack_values, unpack_values
from pgmcli.target.recovery import Recoverer

SEEDS = range(*map(int, os.environ.get("PGM_SEEDS", "0:32").split(":")))
MAX_EVALUATIONS = 30_000
DRAW_COUNT = 2_000
GAUSS_LEGENDRE_NODES = 0.5 + np.array([-0.5, 0, 0.5]) * math.sqrt(0.6)  # exact to degree 5 on (0, 1)


@pytest.fixture(params=SEEDS)
def plan(request, build_model, monkeypatch):
    if request.param % 2:
        monkeypatch.setattr("pgmcli.rewrite.gaussian.sufficient_statistics.MIN_ROWS", 1)
    spec, table = generate_model(request.param)
    print(spec)
    return make_plan(build_model(spec, t=table), use_quadrature=False)


def sum_factors(factors):
    return add_all(reduce_sum(factor.log_density, factor.axes) for factor in factors)


def generate_points(plan, point_count):
    return np.random.default_rng(0).normal(scale=0.5, size=(point_count, plan.dimension_count))


def test_native_density_and_gradient_match_numpy(plan):
    if not plan.dimension_count:
        pytest.skip("nothing is left to sample")
    points, log_density = generate_points(plan, 11), sum_factors(plan.factors)
    values, *gradients = evaluate(
        [log_density, *build_gradient(log_density, plan.free_variables)],
        unpack_values(points, plan.free_variables),
    )
    values = np.broadcast_to(np.fmax(values, -np.inf), len(points))
    compiled_density = CompiledDensity(plan.free_variables, plan.factors, 1)
    native_values, native_gradients = compiled_density.compute_gradient(points)
    np.testing.assert_allclose(native_values, values, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(compiled_density.log_density(points), values, rtol=1e-9, atol=1e-9)

    finite_mask = np.isfinite(values)
    expected = np.hstack(
        [
            np.broadcast_to(
                broadcast_axes(array, derivative.axes, variable.axes),
                (len(points), *get_shape(variable.axes)),
            ).reshape(len(points), -1)
            for array, derivative, variable in zip(
                gradients, build_gradient(log_density, plan.free_variables), plan.free_variables, strict=True
            )
        ]
    )[finite_mask]
    scale = 1 + abs(expected).max(axis=1, keepdims=True)
    np.testing.assert_allclose(
        native_gradients[finite_mask] / scale, expected / scale, atol=1e-7, equal_nan=False
    )

    step = 1e-6 * np.random.default_rng(1).normal(size=plan.dimension_count)
    central_difference = (
        compiled_density.log_density(points[finite_mask] + step)
        - compiled_density.log_density(points[finite_mask] - step)
    ) / 2
    np.testing.assert_allclose(
        central_difference, expected @ step, rtol=1e-4, atol=1e-9 * scale.max(initial=1)
    )


def test_reduced_density_matches_brute_force_marginal(plan):
    points = generate_points(plan, 20)
    (reduced_densities,) = evaluate([sum_factors(plan.factors)], unpack_values(points, plan.free_variables))
    point = points[[np.argmax(np.fmax(reduced_densities, -np.inf))]]
    reference = BruteForceMarginal(plan, point)
    jacobian = sum_factors(
        parameter.jacobian for parameter in plan.sampled_nodes if not parameter.absorbed_prior
    )
    whitened_parameters = [parameter for parameter in plan.sampled_nodes if parameter.absorbed_prior]
    free_values = unpack_values(point, plan.free_variables)
    (actual,) = evaluate(
        [sum_factors(plan.factors) - jacobian - sum_factors(p.jacobian for p in whitened_parameters)],
        free_values,
    )
    actual = (
        actual
        + evaluate(
            [sum_factors(parameter.absorbed_prior for parameter in whitened_parameters)],
            reference.sampled_values,
        )[0]
    )
    assert actual[0] == pytest.approx(reference.log_mass, rel=1e-8, abs=1e-7)
    reference.assert_recovered_means()


class BruteForceMarginal:
    """The unreduced joint density, summed and integrated over the variables that `plan` eliminated.

    Discrete states are enumerated, and Gaussian integrals are computed from the Hessian. A conjugate node is
    fixed at one draw and its conditional is divided out, by log p(θ, z) = log p_reduced(θ) + log p(z | θ).
    """

    def __init__(self, plan, point):
        self.plan, self.point, model = plan, point, plan.model
        free_values = unpack_values(point, plan.free_variables)
        self.sampled_values = {
            parameter.variable: broadcast_axes(
                evaluate([parameter.value], free_values)[0], parameter.value.axes, parameter.variable.axes
            )
            for parameter in plan.sampled_nodes
        }
        steps = {variable: step for step in plan.steps for variable in step.variables}
        terms, censored_terms = [], []
        for node in model.random_nodes:
            if not isinstance(steps.get(node.variable), BarrenStep):
                terms.append(reduce_sum(node.build_log_term(), node.term_axes))
            elif node.is_observed:
                terms.append(reduce_sum(node.build_log_term(marginalise_latent=True), node.term_axes))
                censored_terms += terms[-1:] * node.observation.is_censored
        nodes = [
            node
            for node in model.latent_nodes
            if node.variable in steps and not isinstance(steps[node.variable], BarrenStep)
        ]
        self.eliminated = [node.variable for node in nodes]
        self.draws = self._recover_draws()
        self.grids, self.normal_indices, self.has_conjugate, offset = {}, [], False, 0
        for node in nodes:
            step = steps[node.variable]
            latent_mask = node.observation.latent_mask if node.observation else to_expr(1)
            indices = offset + np.flatnonzero(evaluate_fixed(latent_mask, node.axes))
            offset += node.size
            if isinstance(step, ConjugateStep):
                terms.append(-reduce_sum(step.posterior.log_density(node.variable), node.term_axes))
                self.has_conjugate = True
            elif isinstance(step, LinearWeightStep):
                terms.append(reduce_sum(log(where(equal(node.variable, 0.5), 8 / 18, 5 / 18)), node.axes))
                self.grids |= dict.fromkeys(indices, GAUSS_LEGENDRE_NODES)
            elif node.dist.is_discrete:
                min_state, max_state = model.scope.state_ranges[node.variable]
                self.grids |= dict.fromkeys(indices, range(min_state, max_state + 1))
            elif node.variable in find_inputs(*censored_terms):
                pytest.skip("under a censored child, the density is not normal")
            else:
                self.normal_indices += list(indices)
        if self.normal_indices and plan.graph.indicators:
            pytest.skip("with its mixture summed out, the density is not normal")
        if math.prod(map(len, self.grids.values())) * (1 + len(self.normal_indices)) > MAX_EVALUATIONS:
            pytest.skip("too many states to list")
        self.log_joint = add_all(terms)
        self.rows = np.repeat(self.draws[:1], math.prod(map(len, self.grids.values())), axis=0)
        self.rows[:, list(self.grids)] = list(itertools.product(*self.grids.values()))
        self.variances = np.zeros_like(self.rows)
        log_volumes = self._integrate_normals() if self.normal_indices else 0
        self.log_masses = np.fmax(self._evaluate_rows(self.rows, [self.log_joint])[0] + log_volumes, -np.inf)
        self.log_mass = special.logsumexp(self.log_masses)

    def _recover_draws(self):
        outputs = [(node.variable, node.axes) for node in self.plan.model.latent_nodes]
        points = self.point.repeat(DRAW_COUNT, axis=0)
        draws = Recoverer(self.plan, 1).draw_outputs(outputs, points, np.random.default_rng(0))
        return pack_values(
            self.eliminated,
            unpack_values(np.hstack(draws), [variable for variable, _ in outputs]),
            DRAW_COUNT,
        )

    def _evaluate_rows(self, rows, exprs):
        return evaluate(exprs, self.sampled_values | unpack_values(rows, self.eliminated))

    def _integrate_normals(self):
        """Move each row to its conditional mode, and return log(mass / density at the mode)."""
        row_count, dimension = len(self.rows), len(self.normal_indices)
        self.rows[:, self.normal_indices] = 0
        perturbed_rows = np.repeat(self.rows[:, None], dimension + 1, axis=1)
        perturbed_rows[:, 1 + np.arange(dimension), self.normal_indices] = 1
        perturbed_rows = perturbed_rows.reshape(row_count * (dimension + 1), -1)
        exprs = build_gradient(self.log_joint, self.eliminated)
        derivatives = zip(self.eliminated, exprs, self._evaluate_rows(perturbed_rows, exprs), strict=True)
        gradients = pack_values(
            self.eliminated,
            {v: broadcast_axes(a, e.axes, v.axes) for v, e, a in derivatives},
            len(perturbed_rows),
        )
        gradients = gradients[:, self.normal_indices].reshape(row_count, dimension + 1, dimension)
        precision = gradients[:, :1] - gradients[:, 1:]
        invalid_mask = ~np.isfinite(self._evaluate_rows(self.rows, [self.log_joint])[0])
        precision[invalid_mask], gradients[invalid_mask] = np.eye(dimension), 0
        covariance = np.linalg.inv(precision)
        self.rows[:, self.normal_indices] = np.einsum("rij,rj->ri", covariance, gradients[:, 0])
        self.variances[:, self.normal_indices] = np.einsum("rii->ri", covariance)
        return np.linalg.slogdet(2 * np.pi * covariance)[1] / 2

    def assert_recovered_means(self):
        if self.has_conjugate or not self.eliminated or not np.isfinite(self.log_mass):
            return
        indices, probabilities = [*self.grids, *self.normal_indices], special.softmax(self.log_masses)
        mean = probabilities @ self.rows
        sd = np.sqrt(probabilities @ ((self.rows - mean) ** 2 + self.variances))
        error = abs(self.draws.mean(axis=0) - mean)
        assert (error <= 5.5 * sd / math.sqrt(DRAW_COUNT) + 5 / DRAW_COUNT)[indices].all()
