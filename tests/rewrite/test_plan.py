"""Test rewritten log densities against the original model."""

import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import get_shape
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.rewrite import make_plan
from pgmcli.target.compiled import CompiledDensity
from pgmcli.target.evaluator import pack_values, unpack_values

TABLE_CSV = "x,y,e,g,n\n0,1.2,0.5,a,1\n1,9,0.4,b,0\n2,2.1,0.7,a,4\n3,2.2,0.3,b,2\n"
SPEC_PREFIX = "data: {t: t.csv}\nplates: {k: 3, many: 8, level: {levels: g}}\nnodes:\n"
DISCRETE_LATENT_CASES = {
    "outliers": """
  m: normal(0, 3)
  f: beta(1, 4)
  w: lognormal(1, 1)
  z: {plate: t, dist: bernoulli(f)}
  y: {dist: 'normal(m * x, where(z, hypot(w, e), e))', observed: y}""",
    "components": """
  p: {plate: k, dist: 'dirichlet(2, over=k)'}
  mu: {plate: k, dist: 'normal(0, 5)', ordered: k}
  z: {plate: t, dist: 'categorical(p, over=k)'}
  y: {dist: 'student_t(4, mu[z], e)', observed: y}""",
    "for each group": """
  m: uniform(-3, 3)
  z: {plate: level, dist: 'discrete_uniform(1, 8)'}
  y: {dist: 'laplace(m + z[g], 2)', observed: y}""",
    "two in a row": """
  r: gamma(2, 1)
  z: {plate: t, dist: bernoulli(0.3)}
  q: {plate: t, dist: 'bernoulli(where(z, 0.9, 0.2))'}
  n: {dist: 'poisson(r * q + z)', observed: n}""",
    "change point": """
  r: exponential(1)
  z: discrete_uniform(0, 3)
  n: {dist: 'poisson(where(x < z, r, 2))', observed: n}""",
}


def sum_log_factors(factors):
    return add_all(reduce_sum(factor.log_density, factor.axes) for factor in factors)


@pytest.mark.parametrize("case_name", DISCRETE_LATENT_CASES)
def test_discrete_marginalisation_matches_enumeration(build_model, case_name):
    model = build_model(SPEC_PREFIX + DISCRETE_LATENT_CASES[case_name], t=TABLE_CSV)
    plan = make_plan(model)
    assert "z" in plan.marginalised_names
    free_values = unpack_values(
        np.random.default_rng(0).normal(size=(1, plan.dimension_count)), plan.free_variables
    )
    values = {
        parameter.node.variable: evaluate([parameter.value], free_values)[0]
        for parameter in plan.sampled_nodes
    }
    eliminated_variables = [variable for step in plan.steps for variable in step.variables]
    ranges = [
        range(model.scope.state_ranges[v][0], model.scope.state_ranges[v][1] + 1)
        for v in eliminated_variables
        for _ in np.ndindex(get_shape(v.axes))
    ]
    values |= unpack_values(np.array(list(itertools.product(*ranges)), dtype=float), eliminated_variables)
    log_joint = evaluate(
        [add_all(reduce_sum(node.build_log_term(), node.term_axes) for node in model.random_nodes)], values
    )[0]
    log_jacobian = evaluate(
        [sum_log_factors(parameter.jacobian for parameter in plan.sampled_nodes)], free_values
    )[0]
    np.testing.assert_allclose(
        evaluate([sum_log_factors(plan.factors)], free_values)[0], logsumexp(log_joint) + log_jacobian
    )


@pytest.mark.parametrize("case_name", DISCRETE_LATENT_CASES)
def test_optimised_native_density_matches_interpreter(build_model, case_name):
    header, *lines = TABLE_CSV.splitlines()
    plan = make_plan(
        build_model(SPEC_PREFIX + DISCRETE_LATENT_CASES[case_name], t="\n".join([header, *lines * 9]))
    )
    points = np.random.default_rng(0).normal(scale=2, size=(11, plan.dimension_count))
    reference_expr = sum_log_factors(plan.factors)
    gradient_exprs = build_gradient(reference_expr, plan.free_variables)
    expected_log_density, *gradients = evaluate(
        [reference_expr, *gradient_exprs], unpack_values(points, plan.free_variables)
    )
    density = CompiledDensity(plan.free_variables, plan.factors, jobs=1)
    np.testing.assert_allclose(density.log_density(points), expected_log_density, rtol=1e-12)
    expected_gradient = pack_values(
        plan.free_variables, dict(zip(plan.free_variables, gradients, strict=True)), len(points)
    )
    np.testing.assert_allclose(density.compute_gradient(points)[1], expected_gradient, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "node",
    [
        "{plate: k, dist: 'gamma(2, 1)'}",
        "{plate: k, dist: 'normal(0, 1)', upper: 2}",
        "{plate: k, dist: 'uniform(-1, 3)', ordered: k}",
        "{plate: k, dist: 'halfnormal(1)', ordered: k}",
        "{plate: k, dist: 'dirichlet(1, over=k)'}",
    ],
)
def test_transform_round_trips_and_jacobian_matches_finite_differences(build_model, node):
    spec = f"{SPEC_PREFIX}  a: {node}\n  y: {{dist: 'cauchy(sum(a^2), 1)', observed: y}}"
    (parameter,) = make_plan(build_model(spec, t=TABLE_CSV)).sampled_nodes
    (size,) = get_shape(parameter.free_variable.axes)
    point = np.random.default_rng(1).normal(size=(1, size))

    def constrain_point(free_values):
        return evaluate([parameter.value], {parameter.free_variable: free_values})[0]

    np.testing.assert_allclose(
        evaluate([parameter.inverse], {parameter.node.variable: constrain_point(point)})[0], point
    )
    steps = 1e-6 * np.eye(size)
    jacobian = (constrain_point(point + steps) - constrain_point(point - steps))[:, :size] / 2e-6
    actual = evaluate([sum_log_factors([parameter.jacobian])], {parameter.free_variable: point})[0]
    np.testing.assert_allclose(actual, np.linalg.slogdet(jacobian)[1], atol=1e-7)
