import re
from itertools import pairwise

import numpy as np
import pytest
from scipy import integrate, special, stats

from pgmcli.errors import InputError
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate

SPEC_PREFIX = """\
data: {t: t.csv, curve: {values: {knot: [0, 0.7, 1.6, 4], kept: [0.1, 0.3, 0.9, 1]}}}
plates: {k: [a, b]}
nodes:
  m: normal(0, 1)
"""
TABLE = "y,e,n,gappy\n1.5,0.5,3,1\n2.5,2,4,\n"
M, Y, E, N = 0.4, np.array([1.5, 2.5]), np.array([0.5, 2]), np.array([3, 4])
LATENT_NODE = "x: {plate: t, dist: 'normal(m, 1.2)'}"
OBSERVED_NODE = "y: {dist: 'normal(1 + 2 * x, e)', observed: y}"


def format_spec(*nodes):
    return SPEC_PREFIX + "".join(f"  {node}\n" for node in nodes)


def build_marginal(sigma):
    return stats.norm(1 + 2 * M, np.hypot(2.4, sigma))


def compute_expectation(probability, dist):
    breakpoints = np.unique(np.clip([-np.inf, -20, -1, 0, 0.7, 1, 1.6, 2, 3, 4, 20, np.inf], *dist.support()))
    intervals = pairwise(breakpoints)
    return sum(
        integrate.quad(lambda y: probability(y) * dist.pdf(y), *bounds, epsabs=1e-12)[0]
        for bounds in intervals
    )


@pytest.fixture
def compute_terms(pgm, write_spec):
    def compute_terms(*nodes, assignments=()):
        return pgm("logp", write_spec(format_spec(*nodes), t=TABLE), f"m={M}", *assignments, "--json")[
            "terms"
        ]

    return compute_terms


SELECTION_FUNCTIONS = {
    "y > 0": (lambda y: y > 0, True),
    "1 < y < 3": (lambda y: 1 < y < 3, True),
    "abs(y) > 1": (lambda y: abs(y) > 1, True),
    "log10(y) < log10(3)": (lambda y: 0 < y < 3, True),
    "where(y > 2, 0.9, 0.2)": (lambda y: 0.9 if y > 2 else 0.2, True),
    "0.8 * normal_cdf((y - 1) / 0.3)": (lambda y: 0.8 * special.ndtr((y - 1) / 0.3), True),
    "sigmoid(y / 0.7)": (lambda y: special.expit(y / 0.7), False),
    "sigmoid((y - 1) / 0.01)": (lambda y: special.expit((y - 1) / 0.01), False),
    "2 * sigmoid(-abs(y))": (lambda y: 2 * special.expit(-abs(y)), False),
    "(y > 1) * sigmoid(y)": (lambda y: (y > 1) * special.expit(y), False),
    "interp(y, knot, kept)": (lambda y: np.interp(y, [0, 0.7, 1.6, 4], [0.1, 0.3, 0.9, 1]), False),
}


@pytest.mark.parametrize("selection", SELECTION_FUNCTIONS)
def test_selection_on_noisy_observation_matches_quadrature(compute_terms, build_model, selection):
    (probability, has_closed_form), nodes = (
        SELECTION_FUNCTIONS[selection],
        (LATENT_NODE, OBSERVED_NODE, f"s: {{selects: '{selection}'}}"),
    )
    expected = sum(
        np.log(probability(y) / compute_expectation(probability, build_marginal(e)))
        for y, e in zip(Y, E, strict=True)
    )
    assert compute_terms(*nodes, assignments=["x=0"])["s"] == pytest.approx(expected, abs=1e-6)
    model = build_model(format_spec(*nodes), t=TABLE)
    assert bool(model.approximations) != has_closed_form
    m, log_term = model.nodes["m"].variable, model.extra_terms[0].log_weight
    values, gradients = evaluate(
        [log_term, *build_gradient(log_term, [m])], {m: M + np.array([0, -1e-5, 1e-5])}
    )
    assert gradients[0] == pytest.approx((values[2] - values[1]).sum() / 2e-5, rel=1e-5, abs=1e-8)


DISTRIBUTIONS = {
    "student_t(3, m, 1)": stats.t(3, M),
    "gamma(m, 0.01)": stats.gamma(M, scale=100),
    "lognormal(m, 1)": stats.lognorm(1, scale=np.exp(M)),
    "uniform(m, 3)": stats.uniform(M, 3 - M),
}


@pytest.mark.parametrize("dist", DISTRIBUTIONS)
def test_selection_with_non_normal_latent_matches_quadrature(compute_terms, dist):
    terms = compute_terms(
        f"x: {{plate: t, dist: '{dist}'}}", OBSERVED_NODE, "s: {selects: y > 1.4}", assignments=["x=1"]
    )
    probabilities = [
        compute_expectation(lambda x, e=e: special.ndtr((2 * x - 0.4) / e), DISTRIBUTIONS[dist]) for e in E
    ]
    assert terms["s"] == pytest.approx(-np.log(probabilities).sum(), abs=1e-6)


@pytest.mark.parametrize(
    ("selection", "probability"),
    [
        ("n >= 3", lambda n: n >= 3),
        ("n != 1 and n < 4.5", lambda n: (n != 1) & (n < 4.5)),
        ("1 - 0.9^n", lambda n: 1 - 0.9**n),
    ],
)
def test_selection_on_counts_matches_enumeration(compute_terms, selection, probability):
    terms = compute_terms("n: {dist: 'poisson(10 * m)', observed: n}", f"s: {{selects: '{selection}'}}")
    counts = np.arange(100)
    assert terms["s"] == pytest.approx(
        np.log(probability(N) / (probability(counts) @ stats.poisson.pmf(counts, 4))).sum()
    )


def test_joint_selection_normaliser_marginalises_discrete_latents(compute_terms):
    terms = compute_terms(
        "z: {plate: t, dist: 'categorical([0.3, 0.7], over=k)'}",
        "level: {plate: k, value: [m, 2]}",
        "y: {dist: 'normal(level[z], e)', observed: y}",
        "s: {selects: y > 1}",
        "r: {selects: y < 3}",
        assignments=["z=a"],
    )
    normaliser = sum(
        w * (stats.norm.cdf(3, mu, E) - stats.norm.cdf(1, mu, E)) for w, mu in [(0.3, M), (0.7, 2)]
    )
    assert terms["s, r"] == pytest.approx(-np.log(normaliser).sum())


def test_observed_column_is_constant_when_used_as_covariate(compute_terms):
    terms = compute_terms("w: {dist: 'normal(m, 1)', observed: y}", "s: {selects: w > y / 2}")
    assert terms["s"] == pytest.approx(-stats.norm.logsf(Y / 2, M).sum())


def test_selection_normaliser_is_accurate_in_extreme_tail(compute_terms):
    terms = compute_terms("y: {dist: 'normal(m - 30, 1)', observed: y}", "s: {selects: sigmoid(20 * y)}")
    assert terms["s"] == pytest.approx(-2 * np.log(np.exp(20 * (M - 30) + 200)), rel=1e-6)


@pytest.mark.parametrize(
    ("dist", "variance"), [("normal(x, 2)", 4), ("mvnormal(x, stack([[1, 1.5], [1.5, 4]], k, k), over=k)", 4)]
)
def test_selection_on_vector_element_uses_marginal_variance(compute_terms, dist, variance):
    node = f"v: {{plate: [t, k], dist: '{dist}', observed: 'stack([e, y], k)'}}"
    terms = compute_terms(LATENT_NODE, node, "s: {selects: \"v[:, 'b'] > 1\"}", assignments=["x=0"])
    assert terms["s"] == pytest.approx(-2 * stats.norm.logsf(1, M, np.sqrt(1.44 + variance)))


def test_missing_observation_under_selection_remains_latent(build_model):
    model = build_model(
        format_spec("y: {dist: 'normal(m, 1)', observed: gappy}", "s: {selects: y > 0}"), t=TABLE
    )
    assert not model.is_leaf(model.nodes["y"])


EXPECTED_ERRORS = {
    (LATENT_NODE, OBSERVED_NODE, "s: {selects: e > 0}"): "no random node",
    (LATENT_NODE, OBSERVED_NODE, "s: {selects: m > 0}"): "no random node",
    (LATENT_NODE, OBSERVED_NODE, "s: {selects: y > 2 and x > 0}"): "t.csv:2.*fails the selection",
    (LATENT_NODE, OBSERVED_NODE, "s: {selects: y / 2}"): "t.csv:3.*between 0 and 1, but is 1.25",
    (LATENT_NODE, OBSERVED_NODE, "s: {selects: y > mean(y) - 9}"): "couples the rows",
    (LATENT_NODE, OBSERVED_NODE, "s: {selects: 'y > shift(y, fill=0)'}"): "couples the rows",
    (
        "x: {plate: t, dist: 'normal(shift(x, fill=0), 1)'}",
        OBSERVED_NODE,
        "s: {selects: y > 0}",
    ): "`x` couples",
    (LATENT_NODE, "c: normal(sum(x), 1)", "s: {selects: x > c}"): "depends on the rows",
    ("x: {plate: t, dist: flat()}", OBSERVED_NODE, "s: {selects: y > 0}"): "is `flat",
    (LATENT_NODE, "s: {selects: x > 0}", "b: 2 * s"): "cannot be the parent of `b`",
    (
        LATENT_NODE,
        "s: {selects: x > 0}\nfactors: {f: {plate: t, log: -x}}",
    ): "factor `f` cannot depend on the selected rows of `t`",
}


@pytest.mark.parametrize("nodes", EXPECTED_ERRORS)
def test_invalid_selection_is_rejected(build_model, nodes):
    with pytest.raises(InputError) as exc_info:
        build_model(format_spec(*nodes), t=TABLE)
    assert re.search(EXPECTED_ERRORS[nodes], str(exc_info.value), re.DOTALL), exc_info.value
