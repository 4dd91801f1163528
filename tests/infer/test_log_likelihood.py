import numpy as np
import pytest
from scipy import integrate, stats

from pgmcli.infer.log_likelihood import NoScoreError, build_row_likelihood, group_observations

X, Y = np.array([0.0, 1, 2, 4]), np.array([0.3, 1.5, -1, 2.5])
POINTS_CSV = "x,y,g\n0,0.3,a\n1,1.5,a\n2,-1,b\n4,2.5,b\n"
SPEC_PREFIX = "data: {points: points.csv}\nnodes:\n  m: normal(0, 1)\n"


def compute_log_likelihood(model, **draws):
    (observation_group,) = group_observations(model)
    values = {model.nodes[name].variable: np.array(array, float) for name, array in draws.items()}
    return build_row_likelihood(model, observation_group).evaluate(values, len(draws["m"]), 1)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (
            [
                "t: {dist: 'normal(m, 2)', plate: points, marginalise: false}",
                "x: {dist: 'normal(t, 1)', observed: x}",
                "y: {dist: 'normal(t, 1)', observed: y}",
            ],
            stats.multivariate_normal([0.5, 0.5], [[5, 4], [4, 5]]).logpdf(np.c_[X, Y]),
        ),
        (
            ["b: {dist: bernoulli(0.2), plate: points}", "y: {dist: 'normal(m, 1 + 4 * b)', observed: y}"],
            np.log(0.8 * stats.norm.pdf(Y, 0.5, 1) + 0.2 * stats.norm.pdf(Y, 0.5, 5)),
        ),
        (
            ["y: {dist: 'normal(m, 1)', observed: y}", "kept: {selects: y > -2}"],
            stats.norm.logpdf(Y, 0.5) - stats.norm.logsf(-2, 0.5),
        ),
    ],
)
def test_row_likelihood_is_joint_and_marginalises_row_latents(build_model, nodes, expected):
    model = build_model(SPEC_PREFIX + "".join(f"  {node}\n" for node in nodes), points=POINTS_CSV)
    np.testing.assert_allclose(compute_log_likelihood(model, m=[0.5])[0], expected)


def test_non_conjugate_row_latent_is_integrated_numerically(build_model):
    nodes = "  t: {dist: 'gamma(3, 2)', plate: points}\n  y: {dist: 'normal(m + t^2, 2)', observed: y}\n"

    def joint_pdf(t, y):
        return stats.gamma.pdf(t, 3, scale=0.5) * stats.norm.pdf(y, 0.5 + t**2, 2)

    grid, rng = np.linspace(1e-3, 6, 3000), np.random.default_rng(0)
    latent_draws = np.transpose(
        [rng.choice(grid, 400, p=joint_pdf(grid, y) / joint_pdf(grid, y).sum()) for y in Y]
    )
    actual = compute_log_likelihood(
        build_model(SPEC_PREFIX + nodes, points=POINTS_CSV), m=np.full(400, 0.5), t=latent_draws
    )
    expected = np.log([integrate.trapezoid(joint_pdf(grid, y), grid) for y in Y])
    assert np.abs(actual - expected).max() < 0.01


def test_row_likelihood_conditions_on_shared_latent(build_model):
    nodes = "  a: {dist: 'normal(m, 1)', plate: k}\n  y: {dist: 'normal(a[g], 1)', observed: y}\n"
    nodes += "plates: {k: {levels: g}}\n"
    actual = compute_log_likelihood(build_model(SPEC_PREFIX + nodes, points=POINTS_CSV), m=[0], a=[[1, 2]])
    np.testing.assert_allclose(actual[0], stats.norm.logpdf(Y, [1, 1, 2, 2]))


@pytest.mark.parametrize(
    ("prior", "expected_message"), [("flat()", "has a flat prior"), ("poisson(3)", "cannot be summed")]
)
def test_non_integrable_row_latent_is_named_in_error(build_model, prior, expected_message):
    nodes = f"  t: {{dist: {prior}, plate: points}}\n  y: {{dist: 'normal(m + t, 1)', observed: y}}\n"
    with pytest.raises(NoScoreError, match=f"`t` {expected_message}"):
        compute_log_likelihood(build_model(SPEC_PREFIX + nodes, points=POINTS_CSV), m=[0])
