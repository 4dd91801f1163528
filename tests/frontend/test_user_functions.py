import numpy as np
import pytest
from scipy import optimize, stats

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Axis, make_data, make_input
from pgmcli.expr.ops.external import ExternalCall
from pgmcli.expr.ops.indexing import reduce_sum

X, Y = np.array([0.0, 1, 2, 3, 4]), np.array([0.7, 0.2, -0.2, -0.3, -0.45])
SPEC = f"""
functions:
  decay: models.py:decay
data:
  d:
    values: {{x: {X.tolist()}, y: {Y.tolist()}}}
nodes:
  rate: normal(0.5, 0.2)
  y: {{dist: "normal(decay(x, rate=rate), 0.1)", observed: y}}
"""
CENTRED_DECAY_SOURCE = "def decay(x, rate):\n    x *= -rate\n    return np.exp(x) - np.exp(x).mean()\n"


@pytest.fixture
def write_project(write_spec):
    def write_project(source, spec=SPEC):
        path = write_spec(spec)
        path.with_name("models.py").write_text(f"import numpy as np\n{source}")
        return path.name

    return write_project


def log_density(rate):
    curve = np.exp(-rate * X)
    return stats.norm.logpdf(rate, 0.5, 0.2) + stats.norm.logpdf(Y, curve - curve.mean(), 0.1).sum()


def test_non_elementwise_mutating_function_is_sampled_by_emcee(write_project, pgm):
    result = pgm(
        "run",
        write_project(CENTRED_DECAY_SOURCE),
        "--allow-python",
        "--no-plots",
        "--ess",
        400,
        "--out",
        "o",
        "--json",
    )
    grid = np.linspace(-0.5, 2, 200)
    weights = np.exp([log_density(rate) for rate in grid])
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    draws = np.genfromtxt("o/chains.csv", delimiter=",", names=True)["rate"]
    assert result["method"] == "emcee"
    assert draws.mean() == pytest.approx(mean, abs=4 * sd / 400**0.5)


def test_logp_and_fit_evaluate_user_function(write_project, pgm):
    spec = write_project("print('hello')\n" + CENTRED_DECAY_SOURCE)
    result = pgm("logp", spec, "rate=0.3", "--allow-python", "--json")
    assert result["logp"] == pytest.approx(log_density(0.3))
    optimum = optimize.minimize_scalar(lambda rate: -log_density(rate), (0.3, 0.8))
    assert pgm("fit", spec, "--allow-python", "--json")["mode"]["rate"] == pytest.approx(optimum.x, abs=1e-6)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def decay(x, rate):\n    return 1 / 0", "models.py:3: error: `decay` raised ZeroDivisionError"),
        ("def decay(x, rate):\n    return x[1:]", "models.py:2: error: `decay` returned shape (4,), not"),
        ("def decay(x, rate):\n    pass", "models.py:2: error: `decay` returned None"),
        ("def decay(x):\n    return x", "spec.yaml:8:21: error: `decay` raised TypeError"),
        ("def decay(x, rate)\n    pass", "models.py:2: error: importing models.py raised SyntaxError"),
        ("def decays(x, rate):\n    pass", "spec.yaml:2:3: error: models.py has no function `decay`"),
    ],
)
def test_user_function_error_reports_line_number(write_project, pgm, tmp_path, source, message):
    assert message in pgm("run", write_project(source), "--allow-python", "--out", "o", status=2)
    assert not (tmp_path / "o").exists()


def test_module_is_not_imported_without_allow_python(write_project, pgm, tmp_path):
    assert "--allow-python" in pgm("check", write_project("open('ran', 'w').close()"), status=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("coupling", [0, 1])
@pytest.mark.parametrize("centre", [0, 1e-9, 2459000.5])
def test_finite_differences_match_exact_gradient(coupling, centre):
    row_axis, band_axis, batch_axis = Axis("row", 5), Axis("band", 3), Axis("other", 2)
    a, b = make_input("a", [band_axis]), make_input("b", [batch_axis])
    x = make_data(centre + np.linspace(-1, 1, 5), [row_axis])
    weights = make_data(np.arange(30), [row_axis, band_axis, batch_axis])

    def evaluate_numpy(arrays):
        x, a, b = arrays
        return 1 / (1 + (x - b) ** 2) * (a**2 + coupling * a.sum(axis=0))

    exact_expr = 1 / (1 + (x - b) ** 2) * (a**2 + coupling * reduce_sum(a, [band_axis]))
    point = {a: np.array([[0.5, -2, 30]]), b: centre + np.array([[0, 0.3]])}
    actual_gradients, expected_gradients = (
        evaluate(build_gradient(reduce_sum(weights * value, weights.axes), [a, b]), point)
        for value in (ExternalCall(evaluate_numpy, (band_axis, row_axis))(x, a, b), exact_expr)
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
