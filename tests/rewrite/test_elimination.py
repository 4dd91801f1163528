"""Test each elimination step against the original model: log p(θ, z) = log p_reduced(θ) + log p(z | θ)."""

# ruff: noqa: E501  (specs have one node per line)
import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import count_elements
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.rewrite import make_plan
from pgmcli.target.compiled import CompiledDensity
from pgmcli.target.evaluator import pack_values, unpack_values
from pgmcli.target.recovery import Recoverer

TABLE_CSV = """x,y,e,g,h,n,gap,limit,site
0.3,1.2,0.5,a,p,1,0.4,0,1
1.1,3.0,0.4,b,p,0,,1,1
2.0,2.1,0.7,a,p,4,1.9,0,2
3.4,2.2,0.3,c,q,2,,0,2
4.1,4.0,0.6,c,q,3,2.5,1,2
5.0,3.1,0.9,b,p,1,3.3,0,1
6.2,5.5,0.2,c,q,0,4.0,0,2
"""
SPEC_PREFIX = """
data: {t: t.csv}
plates: {k: 2, j: {like: k}, G: [a, b, c, empty], H: [p, q], three: 3}
nodes:
  m: normal(0, 2)
  s: lognormal(0, 0.3)
  anchor: {dist: 'cauchy(m, s)', observed: 0}
"""
DRAW_COUNT = 20_000


class EliminationCase:
    """Holds a plan, one sampler point, and the log joint as a function of the eliminated variables."""

    def __init__(self, build_model, nodes, csv_text=TABLE_CSV):
        self.model = model = build_model(SPEC_PREFIX + nodes.strip("\n"), t=csv_text)
        self.plan = plan = make_plan(model)
        self.point = np.random.default_rng(3).normal(scale=0.6, size=(1, plan.dimension_count))
        free_values = unpack_values(self.point, plan.free_variables)
        self.sampled_values = {
            parameter.variable: evaluate([parameter.value], free_values)[0]
            for parameter in plan.sampled_nodes
        }
        self.eliminated_variables = [
            node.variable for node in model.latent_nodes if node.name in plan.marginalised_names
        ]
        self.element_count = sum(count_elements(v.axes) for v in self.eliminated_variables)
        self.log_joint = add_all(
            reduce_sum(model.build_log_term(node), node.term_axes) for node in model.random_nodes
        )
        log_jacobian = add_all(
            reduce_sum(parameter.jacobian.log_density, parameter.jacobian.axes)
            for parameter in plan.sampled_nodes
        )
        self.density = CompiledDensity(plan.free_variables, plan.factors, 1)
        self.reduced_log_density = (
            self.density.log_density(self.point)[0] - evaluate([log_jacobian], free_values)[0][0]
        )

    def evaluate_at(self, latent_values, exprs=None):
        return evaluate(
            exprs or [self.log_joint],
            self.sampled_values | unpack_values(np.atleast_2d(latent_values), self.eliminated_variables),
        )

    def draw_latents(self, exprs=None, draw_count=DRAW_COUNT):
        outputs = [(expr, expr.axes) for expr in exprs or self.eliminated_variables]
        points = self.point.repeat(draw_count, axis=0)
        return np.hstack(Recoverer(self.plan, 1).draw_outputs(outputs, points, np.random.default_rng(0)))

    def assert_recovered_moments(self, mean, covariance):
        draws, sd = self.draw_latents(), np.sqrt(np.diag(covariance))
        assert (abs(draws.mean(axis=0) - mean) <= 4.5 * sd / math.sqrt(DRAW_COUNT) + 1e-9).all()
        products = np.einsum("di,dj->dij", draws - mean, draws - mean)
        assert (
            abs(products.mean(axis=0) - covariance)
            <= 5 * products.std(axis=0) / math.sqrt(DRAW_COUNT) + 1e-3 * np.outer(sd, sd) + 2e-4
        ).all()
        start = 0
        for variable in self.eliminated_variables:
            element_slice = slice(start, start := start + count_elements(variable.axes))
            recoverer = Recoverer(self.plan, 1)
            for moments in {
                recoverer.get_conditional_moments(variable),
                recoverer.compute_marginal_moments(variable),
            } - {None}:
                means, variances = (self.draw_latents([expr + 0 * variable]) for expr in moments)
                np.testing.assert_allclose(
                    means.mean(axis=0),
                    mean[element_slice],
                    atol=4.5 * means.std(axis=0).max() / math.sqrt(DRAW_COUNT) + 1e-6,
                )
                np.testing.assert_allclose(
                    variances.mean(axis=0) + means.var(axis=0), sd[element_slice] ** 2, rtol=0.05, atol=1e-4
                )

    def assert_gradient_matches_differences(self):
        steps = 1e-6 * np.eye(self.plan.dimension_count)
        differences = self.density.log_density(self.point + steps) - self.density.log_density(
            self.point - steps
        )
        np.testing.assert_allclose(
            self.density.compute_gradient(self.point)[1][0], differences / 2e-6, rtol=1e-5, atol=1e-5
        )


GAUSSIAN_CASES = {
    "errors in x and y": """
  u: {plate: t, dist: 'normal(m, 3 * s)'}
  v: {plate: t, dist: 'normal(1 + m * u, s)'}
  x: {dist: 'normal(u, e)', observed: x}
  y: {dist: 'normal(v, e)', observed: gap}""",
    "flat": """
  u: {plate: t, dist: flat()}
  x: {dist: 'normal(2 * u, e)', observed: x}
  y: {dist: 'normal(m * u, s)', observed: y}""",
    "slopes and intercepts": """
  a: {plate: G, dist: 'normal(m, s)'}
  b: {plate: G, dist: 'normal(0, 2 * s)'}
  y: {dist: 'normal(a[g] + b[g] * x + m * e, s * e)', observed: gap}""",
    "nested, with weights that vary": """
  top: {plate: H, dist: 'normal(m, s)'}
  a: {plate: G, dist: 'normal(0, s)'}
  y: {dist: 'normal(top[h] + m * a[g] + exp(m * x / 9), hypot(s, e))', observed: y}""",
    "correlated effects": """
  c: {plate: [G, k], dist: 'mvnormal(m, stack([[s^2, 0.3 * s], [0.3 * s, 1]], k, k), over=k)'}
  y: {dist: 'normal(sum(c[g, :] * stack([1, x], k), k), e)', observed: y}""",
    "correlated errors": """
  u: {plate: t, dist: 'normal(m, 2)'}
  xy:
    dist: mvnormal(stack([u, m * u], k), precision=stack([[s + 1, e], [e, 2]], k, k), over=k)
    observed: stack([x, y], k)""",
    "random walk": """
  u: {plate: t, first: 'normal(0, 10)', dist: 'normal(m * shift(u, t), s)'}
  y: {dist: 'normal(u, e)', observed: gap}""",
    "second order": """
  u: {plate: t, dist: 'normal(m * shift(u, t, fill=1) - 0.3 * shift(u, t, by=2, fill=0), s)'}
  v: {plate: t, dist: 'normal(u, 0.5)'}
  y: {dist: 'normal(v, e)', observed: y}""",
    "level and trend": """
  b: {plate: t, first: 'normal(0, 2)', dist: 'normal(shift(b, t), 0.3 * s)'}
  u: {plate: t, first: 'normal(m, 5)', dist: 'normal(shift(u + b, t), s)'}
  y: {dist: 'normal(u, e)', observed: y}""",
    "interleaved series": """
  u: {plate: t, dist: 'normal(m * shift(u, t, fill=0, within=h) - 0.2 * shift(u, t, by=2, fill=1, within=h), s)'}
  y: {dist: 'normal(u + shift(u, t, fill=0, within=h), e)', observed: gap}""",
    "moving average": """
  u: {plate: t, dist: 'normal(0, s)'}
  y: {dist: 'normal(u + m * shift(u, t, fill=0), e)', observed: y}""",
    "two processes": """
  f: {plate: t, dist: 'mvnormal(m, matern32(x, s), over=t)'}
  q: {plate: t, dist: 'mvnormal(0, s * matern12(x, 4), over=t)'}
  y: {dist: 'normal(e * f + q, e)', observed: gap}""",
    "a process seen twice": """
  f: {plate: t, dist: 'mvnormal(0, matern32(x, s), over=t)'}
  y: {dist: 'normal(f + m, e)', observed: y}
  n: {dist: 'normal(2 * f, s)', observed: n}""",
}


@pytest.mark.parametrize("case_name", GAUSSIAN_CASES)
def test_gaussian_elimination_matches_exact_conditional(build_model, case_name):
    case = EliminationCase(build_model, GAUSSIAN_CASES[case_name])
    assert case.plan.dimension_count == 2, case.plan.skip_reasons
    gradient_exprs = build_gradient(case.log_joint, case.eliminated_variables)
    latent_values = np.vstack([np.zeros(case.element_count), np.eye(case.element_count)])
    gradients = pack_values(
        case.eliminated_variables,
        dict(zip(case.eliminated_variables, case.evaluate_at(latent_values, gradient_exprs), strict=True)),
        len(latent_values),
    )
    covariance = np.linalg.inv(gradients[0] - gradients[1:])
    mean = covariance @ gradients[0]
    z = case.draw_latents(draw_count=4)
    log_conditional = stats.multivariate_normal(mean, covariance).logpdf(z)
    np.testing.assert_allclose(case.evaluate_at(z)[0], case.reduced_log_density + log_conditional, rtol=1e-9)
    case.assert_recovered_moments(mean, covariance)
    case.assert_gradient_matches_differences()


MARKOV_CHAIN_CASES = {
    "two states": """
  p: {plate: [k, j], dist: 'dirichlet(2, over=j)'}
  z: {plate: t, first: 'categorical([0.3, 0.7], over=j)', dist: 'categorical(p[shift(z, t), :], over=j)'}
  y: {dist: 'normal(m + 2 * z, s)', observed: gap}""",
    "interleaved": """
  z: {plate: t, dist: 'bernoulli(0.2 + 0.6 * shift(z, t, fill=0.5, within=g))'}
  n: {dist: 'poisson(s + exp(m) * z)', observed: n}""",
    "forbidden steps": """
  z: {plate: t, dist: 'bernoulli(where(shift(z, t, fill=0), 1, sigmoid(m)))'}
  y: {dist: 'normal(1 + 3 * z, 2 * s)', observed: y}""",
}


@pytest.mark.parametrize("case_name", MARKOV_CHAIN_CASES)
def test_markov_chain_elimination_matches_enumeration(build_model, case_name):
    case = EliminationCase(build_model, MARKOV_CHAIN_CASES[case_name])
    assert case.plan.marginalised_names == ("z",), case.plan.skip_reasons
    states = np.array(list(itertools.product([0.0, 1.0], repeat=case.element_count)))
    (log_joints,) = case.evaluate_at(states)
    assert case.reduced_log_density == pytest.approx(special.logsumexp(log_joints))
    probabilities = special.softmax(log_joints)
    case.assert_recovered_moments(probabilities @ states, np.cov(states.T, aweights=probabilities, bias=True))
    case.assert_gradient_matches_differences()


ELEMENTWISE_CASES = {
    "beta": (0, 1, "u: {plate: G, dist: 'beta(1 + s, 2)'}\n  n: {dist: 'binomial(5, u[g])', observed: n}"),
    "gamma": (0, 300, "u: {plate: G, dist: 'gamma(2 + s, s)'}\n  n: {dist: 'poisson(u[g] * e)', observed: n}\n  y: {dist: 'gamma(2, s * u[g])', observed: gap}"),
    "weight": (0.2, 0.9, "u: {plate: t, dist: 'uniform(0.2, 0.9)'}\n  y: {dist: 'mixture([u, 1 - u], [normal(m + x, e), cauchy(0, s)])', observed: y}"),
    "beta weight": (0, 1, "u: {plate: t, dist: 'beta(2, 1 + s)'}\n  y: {dist: 'bernoulli(0.1 + 0.8 * u)', observed: limit}"),
    "upper limits": (-25, 25, "u: {plate: t, dist: 'normal(m, s)'}\n  x: {dist: 'normal(u, 2)', observed: x}\n  y: {dist: 'normal(m * u, e)', observed: y, is_upper_limit: limit, is_lower_limit: n == 4}"),
    "mixed population": (-25, 25, "u: {plate: t, dist: 'mixture([0.3, 0.7], [normal(m, s), normal(4, 1)])'}\n  y: {dist: 'normal(u, e)', observed: y}"),
    "quadrature": (-12, 12, "u: {plate: t, dist: 'normal(m, s)'}\n  n: {dist: 'poisson(log=u)', observed: n}"),
    "quadrature, bounded": (1e-9, 60, "u: {plate: t, dist: 'lognormal(m, s)'}\n  y: {dist: 'normal(u, e)', observed: y}"),
}  # fmt: skip


@pytest.mark.parametrize("case_name", ELEMENTWISE_CASES)
def test_elementwise_elimination_matches_quadrature(build_model, monkeypatch, case_name):
    monkeypatch.setattr(
        "pgmcli.rewrite.marginalise.quadrature.MIN_ELEMENTS", 1 if "quadrature" in case_name else 100
    )
    lower, upper, nodes = ELEMENTWISE_CASES[case_name]
    case = EliminationCase(build_model, f"  {nodes}")
    assert case.plan.marginalised_names == ("u",), case.plan.skip_reasons
    (z,), (nodes, weights) = case.draw_latents(draw_count=1), special.roots_legendre(2000)
    grid, weights = lower + (upper - lower) * (nodes + 1) / 2, weights * (upper - lower) / 2
    (log_joint,), log_conditional, means, variances = case.evaluate_at(z)[0], 0, [], []
    for index in range(case.element_count):
        latent_values = np.where(np.arange(case.element_count) == index, grid[:, None], z)
        density = np.exp(case.evaluate_at(latent_values)[0] - log_joint)
        mass, first_moment, second_moment = (weights @ (density * grid**power) for power in range(3))
        log_conditional -= math.log(mass)
        means.append(first_moment / mass)
        variances.append(second_moment / mass - means[-1] ** 2)
    assert log_joint == pytest.approx(case.reduced_log_density + log_conditional, abs=1e-3)
    case.assert_recovered_moments(np.array(means), np.diag(variances))


@pytest.mark.parametrize(
    "likelihood",
    [
        "'categorical(u[h, :], over=k)', observed: site",
        "'multinomial(5, u[h, :], over=k)', observed: 'stack([n, 5 - n], k)'",
    ],
)
def test_dirichlet_elimination_matches_conjugate_posterior(build_model, likelihood):
    case = EliminationCase(
        build_model,
        f"  u: {{plate: [H, k], dist: 'dirichlet(s + exp(m), over=k)'}}\n  c: {{dist: {likelihood}}}",
    )
    (step,) = case.plan.steps
    z = case.draw_latents(draw_count=3)
    (log_conditional,) = case.evaluate_at(
        z,
        [
            reduce_sum(
                step.posterior.log_density(case.eliminated_variables[0]), case.plan.model.nodes["u"].term_axes
            )
        ],
    )
    np.testing.assert_allclose(case.evaluate_at(z)[0], case.reduced_log_density + log_conditional)


def test_sufficient_statistics_are_accurate_with_large_offset(build_model):
    rng = np.random.default_rng(0)
    x, e = 2_460_000 + rng.random(300), rng.uniform(0.5, 2, 300)
    csv_text = "x,y,e\n" + "\n".join(f"{a},{b},{c}" for a, b, c in zip(x, rng.normal(x, e), e, strict=True))
    nodes = "  b: {plate: k, dist: 'cauchy(0, 1)'}\n  y: {dist: 'normal(x + m + sum(b * stack([e, x - 2460000], k), k), s * e)', observed: y}"
    case = EliminationCase(build_model, nodes, csv_text)
    assert case.plan.summarised_factors
    assert case.reduced_log_density == pytest.approx(
        evaluate([case.log_joint], case.sampled_values)[0][0], abs=1e-6
    )


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ("y: {dist: 'normal(u^2, e)', observed: y}", "linearly"),
        ("y: {dist: 'normal(u, exp(u))', observed: y}", "scale"),
        ("y: {dist: 'normal(u - mean(u), e)', observed: y}", "one element at a time"),
        ("y: {dist: 'normal(u + roll(u, t), e)', observed: y}", "several"),
        ("y: {dist: 'normal(u, e)', observed: y, lower: 0}", "not normal"),
    ],
)
def test_unsupported_gaussian_structure_is_not_marginalised(build_model, nodes, expected_message):
    plan = make_plan(
        build_model(f"{SPEC_PREFIX}  u: {{plate: t, dist: 'normal(m, s)'}}\n  {nodes}", t=TABLE_CSV)
    )
    assert not plan.marginalised_names
    assert expected_message in next(iter(plan.skip_reasons.values()))


@pytest.mark.parametrize("mean", ["exp(u)", "u - mean(u)", "cumsum(u)"])
def test_chain_with_nonlinear_or_nonlocal_child_is_not_marginalised(build_model, mean):
    nodes = f"  u: {{plate: t, dist: 'normal(shift(u, t, fill=m), s)'}}\n  y: {{dist: 'normal({mean}, e)', observed: y}}"
    assert not make_plan(build_model(SPEC_PREFIX + nodes, t=TABLE_CSV)).marginalised_names


@pytest.mark.parametrize("likelihood", ["normal(u^2, 0.2)", "cauchy(u, 0.1)", "normal(u * exp(-u), 0.1)"])
def test_quadrature_skips_possibly_bimodal_integrand(build_model, monkeypatch, likelihood):
    monkeypatch.setattr("pgmcli.rewrite.marginalise.quadrature.MIN_ELEMENTS", 1)
    nodes = f"  u: {{plate: t, dist: 'normal(m, s)'}}\n  y: {{dist: '{likelihood}', observed: y}}"
    assert not make_plan(build_model(SPEC_PREFIX + nodes, t=TABLE_CSV)).marginalised_names


def test_moments_propagate_through_normal_parent_without_sampling(build_model):
    case = EliminationCase(build_model, GAUSSIAN_CASES["errors in x and y"])
    recoverer, child_expr = Recoverer(case.plan, 1), case.model.nodes["v"].expr
    assert any(map(recoverer.is_marginalised, recoverer.get_conditional_moments(child_expr)))
    assert not any(map(recoverer.is_marginalised, recoverer.compute_marginal_moments(child_expr)))
