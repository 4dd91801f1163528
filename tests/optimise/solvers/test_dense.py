import math

import numpy as np
import pytest
from scipy import optimize, stats

X = [-2.0, -1.0, 0.5, 1.0, 2.0, 3.5]
Y = [-1.1, 0.2, 0.4, 2.9, 2.2, 3.0]
TABLE_CSV = "x,y,up\n" + "".join(f"{x},{y},{int(x > 0)}\n" for x, y in zip(X, Y, strict=True))


@pytest.fixture
def fit_nodes(write_spec, pgm):
    def fit_nodes(*nodes, status=0, options=()):
        spec = "data: {t: t.csv}\nnodes:\n" + "".join(f"  {node}\n" for node in nodes)
        return pgm("fit", write_spec(spec, t=TABLE_CSV), "--json", *options, status=status)

    return fit_nodes


def format_observed(distribution, column="y"):
    return f"{column}: {{dist: '{distribution}', observed: {column}}}"


def test_mode_excludes_jacobian_and_sd_uses_constrained_scale(fit_nodes):
    output = fit_nodes("m: flat()", "s: {dist: flat(), lower: 0}", "v: s^2", format_observed("normal(m, s)"))
    s = np.std(Y)
    assert output["mode"] == pytest.approx({"m": np.mean(Y), "s": s, "v": s**2}, rel=1e-9)
    assert output["sd"] == pytest.approx({"m": s / 6**0.5, "s": s / 12**0.5, "v": s**2 / 3**0.5}, rel=1e-5)
    assert output["logp"] == pytest.approx(stats.norm.logpdf(Y, np.mean(Y), s).sum())


def test_boundary_mode_equals_bound_exactly(fit_nodes):
    output = fit_nodes(
        "a: uniform(-3, 0.25)",
        "b: halfnormal(5)",
        "c: flat()",
        format_observed("normal(c + a * x - b * x, 1)"),
    )
    assert (output["mode"]["a"], output["mode"]["b"]) == (0.25, 0)
    assert output["sd"] == {"a": None, "b": None, "c": pytest.approx(6**-0.5)}


def test_laplace_prior_gives_exact_zero_with_logistic_likelihood(fit_nodes):
    output = fit_nodes(
        "a: laplace(0, 0.1)", "b: laplace(0, 2)", format_observed("bernoulli(logit=a + b * x)", "up")
    )
    reference = optimize.minimize_scalar(lambda b: b / 2 + np.logaddexp(0, -b * np.abs(X)).sum(), tol=1e-12)
    assert output["mode"] == {"a": 0, "b": pytest.approx(reference.x, rel=1e-6)}
    assert output["sd"]["a"] is None
    assert output["sd"]["b"] > 0


def test_mode_on_data_dependent_boundary_has_no_sd(fit_nodes):
    output = fit_nodes("w: uniform(0, 100)", format_observed("uniform(-w, w)"))
    assert (output["mode"], output["sd"]) == ({"w": pytest.approx(3, abs=1e-8)}, {"w": None})


def test_discrete_latents_are_marginalised(fit_nodes):
    output = fit_nodes(
        "m: normal(0, 5)", "z: {plate: t, dist: bernoulli(0.2)}", format_observed("normal(m, where(z, 5, 1))")
    )

    def compute_loss(m):
        return (
            -stats.norm.logpdf(m, 0, 5)
            - np.log(stats.norm.pdf(Y, m) * 0.8 + stats.norm.pdf(Y, m, 5) * 0.2).sum()
        )

    reference = optimize.minimize_scalar(compute_loss, tol=1e-12)
    assert (output["mode"]["m"], output["logp"]) == pytest.approx((reference.x, -reference.fun), rel=1e-6)


@pytest.mark.parametrize(
    ("nodes", "expected_name", "expected_code"),
    [
        (["a: flat()", "b: flat()", format_observed("cauchy(a + b, 1)")], "`b`", "flat_or_monotonic"),
        (["a: flat()", "b: flat()", format_observed("normal(a * b, 1)")], "`b`", "flat_or_monotonic"),
        (["a: flat()", format_observed("laplace(a, 1)")], "`a`", "flat_or_monotonic"),
        (["a: flat()", format_observed("bernoulli(logit=a * x)", "up")], "`a`", "flat_or_monotonic"),
        (["a: normal(0, 3)", format_observed("normal(a^2, 1)")], "`a`", "tied_modes"),
        (
            ["a: uniform(0, 1)", "m: normal(0, 1)", format_observed("cauchy(m, 1)")],
            "`a`",
            "flat_or_monotonic",
        ),
        (["a: gamma(0.5, 1)", format_observed("normal(a, 30)")], "`a`", "unbounded_density"),
        (
            ["a: {dist: flat(), lower: 0}", format_observed("student_t(a, t.y, 1)")],
            "`a`",
            "infinite_estimate",
        ),
        (
            [
                "m: normal(0, 9)",
                "a: halfnormal(5)",
                "u: {plate: t, dist: 'normal(m, a)'}",
                format_observed("normal(u, 2)"),
            ],
            "`a`",
            "unbounded_funnel",
        ),
    ],
    ids=["sum", "product", "even median", "separated", "mirror", "unused", "pole", "endless", "funnel"],
)
def test_nonexistent_or_non_unique_mode_exits_with_status_3(fit_nodes, nodes, expected_name, expected_code):
    output = fit_nodes(*nodes, status=3)
    (message,) = output["reasons"]
    assert expected_name in message
    assert [failure["code"] for failure in output["failures"]] == [expected_code]


def test_secondary_mode_is_reported_in_notes(fit_nodes):
    output = fit_nodes("a: normal(0.2, 1)", format_observed("normal(a^2, 1)"))
    assert output["mode"]["a"] > 0
    assert "secondary mode" in output["notes"][0]


def test_marginalised_coefficients_give_marginal_likelihood(fit_nodes):
    nodes = [
        "a: normal(0, 2)",
        "b: normal(1, 3)",
        "s: lognormal(0, 1)",
        format_observed("normal(a + b * x, s)"),
    ]
    output = fit_nodes(*nodes, options=["--marginalise", "a", "--marginalise", "b"])
    design = np.c_[np.ones(6), X]

    def compute_covariance(s):
        return design @ np.diag([4, 9]) @ design.T + s**2 * np.eye(6)

    def compute_loss(s):
        return -stats.lognorm.logpdf(s, 1) - stats.multivariate_normal.logpdf(Y, X, compute_covariance(s))

    reference = optimize.minimize_scalar(compute_loss, bounds=(0.1, 5), options={"xatol": 1e-10})
    a, b = [0, 1] + np.diag([4, 9]) @ design.T @ np.linalg.solve(
        compute_covariance(reference.x), np.subtract(Y, X)
    )
    assert output["mode"] == pytest.approx({"a": a, "b": b, "s": reference.x}, rel=1e-6)
    assert math.isclose(output["logp"], -reference.fun, rel_tol=1e-9)


def test_marginalising_non_conjugate_node_is_rejected(fit_nodes):
    output = fit_nodes(
        "a: normal(0, 2)", format_observed("cauchy(a, 1)"), status=2, options=["--marginalise", "a"]
    )
    assert "`a` cannot be integrated out exactly" in output["errors"][0]["message"]


def test_weak_laplace_prior_does_not_shrink_precise_estimate_to_zero(fit_nodes):
    output = fit_nodes("a: laplace(0, 1000)", format_observed("normal(a * 1e5, 1)"))
    assert (output["mode"]["a"], output["sd"]["a"]) == pytest.approx(
        (np.mean(Y) / 1e5, 6**-0.5 / 1e5), rel=1e-5
    )


def test_mode_at_support_vertex_is_located(fit_nodes):
    output = fit_nodes("a: flat()", "b: flat()", format_observed("uniform(a, b)"))
    assert output["mode"] == pytest.approx({"a": min(Y), "b": max(Y)}, abs=1e-7)


def test_nonsmooth_mode_has_no_sd(fit_nodes):
    assert fit_nodes("a: normal(0, 5)", format_observed("normal(abs(a) + 3, 1)"))["sd"] == {"a": None}


def test_density_with_asymptotic_supremum_reports_no_mode(fit_nodes):
    assert "`a`" in fit_nodes("a: flat()", "n: {dist: 'poisson(log=a)', observed: 0}", status=3)["reasons"][0]


def test_marginalising_collinear_design_fails(fit_nodes):
    options = ["--marginalise", "a", "--marginalise", "b"]
    output = fit_nodes(
        "a: flat()", "b: flat()", format_observed("normal(a + b * (x + 3e7), 1)"), status=3, options=options
    )
    assert "collinear" in output["reasons"][0]
    assert output["failures"][0]["code"] == "collinear_design"


def test_scalar_conjugate_node_is_marginalised(fit_nodes):
    output = fit_nodes("p: beta(2, 5)", format_observed("bernoulli(p)", "up"), options=["--marginalise", "p"])
    assert output["mode"] == pytest.approx({"p": 5 / 11})


def test_unbounded_hierarchical_density_is_detected_despite_local_mode(fit_nodes):
    nodes = ["s: halfnormal(5)", "u: {plate: t, dist: 'normal(0, s)'}", format_observed("normal(u, 0.01)")]
    assert "--marginalise u" in fit_nodes(*nodes, status=3)["reasons"][0]
