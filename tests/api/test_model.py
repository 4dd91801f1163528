import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from threadpoolctl import threadpool_info

import pgmcli

ROOT = Path(__file__).parents[2]
Y = np.array([1.2, 0.4, 2.5, 1.9])
SPEC = {"nodes": {"s": "lognormal(0, 1)", "y": {"dist": "normal(1, s)", "observed": "y"}}}


def compute_log_joint(s, y=Y):
    return stats.lognorm.logpdf(s, 1) + stats.norm.logpdf(y, 1, s).sum()


def test_documented_python_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    namespace = {}
    for block in re.findall(r"^```python\n(.*?)^```", Path("docs/python.md").read_text(), re.M | re.S):
        exec(block, namespace)
    assert {"4", "12", "20", "27"} <= set(namespace["flagged"])  # the injected outliers
    assert namespace["nodes"]["noise"].shape == (200, 32)


def test_package_import_skips_numpy_and_yaml():
    code = "import sys, pgmcli; sys.exit(bool({'numpy', 'yaml'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_lazy_emcee_import_preserves_kde_move():
    code = (
        "import sys; from pgmcli.runtime.libraries import import_emcee_without_stats;"
        "import_emcee_without_stats(); import emcee;"
        "assert 'scipy.stats' not in sys.modules; emcee.moves.KDEMove();"
        "assert emcee.moves.kde.gaussian_kde([1, 2, 4]).n == 3"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_api_run_matches_cli_without_side_effects(write_spec, pgm, tmp_path):
    write_spec(json.dumps({"data": {"d": "d.csv"}, **SPEC}), d="y\n" + "\n".join(map(str, Y)))
    model = pgmcli.load(SPEC, {"d": pd.DataFrame({"y": Y})})

    def capture_global_state():
        return np.random.get_state()[1].tolist(), np.geterr(), threadpool_info(), sorted(tmp_path.iterdir())

    initial_state, result = capture_global_state(), model.run(seed=3, ess=400)
    assert capture_global_state() == initial_state
    pgm("run", "spec.yaml", "--seed", 3, "--ess", 400, "--no-plots", "--out", "cli")
    model.run(seed=3, ess=400, out="api", plots=False)
    assert Path("api/chains.csv").read_bytes() == Path("cli/chains.csv").read_bytes()
    np.testing.assert_allclose(result.draws("s").ravel(), pd.read_csv("cli/chains.csv")["s"])
    assert result.summary["s"] == pytest.approx(dict(pd.read_csv("cli/summary.csv", index_col=0).loc["s"]))
    np.testing.assert_array_equal(result.to_arviz().observed_data["y"], Y)


def test_failed_fit_raises_unless_check_is_disabled():
    model = pgmcli.load({"nodes": {"a": "flat()", "y": {"dist": "normal(0 * a, 1)", "observed": 1}}})
    with pytest.raises(pgmcli.UntrustedError) as exc_info:
        model.fit()
    assert exc_info.value.reasons == model.fit(check=False).reasons != ()


@pytest.mark.parametrize(
    "table",
    [
        {"y": [*Y, None]},
        {"y": np.ma.masked_equal([*Y, -9], -9)},
        pd.DataFrame({"y": pd.array([*Y, None], dtype="Float64"), "note": list("abcde")}),
        np.array([(y,) for y in (*Y, np.nan)], dtype=[("y", float)]),
    ],
)
def test_missing_values_are_recognised_in_each_table_type(table):
    assert pgmcli.load(SPEC, {"d": table}).logp({"s": 0.7}) == pytest.approx(compute_log_joint(0.7))


def test_logp_accepts_numeric_and_state_arrays():
    nodes = {
        "a": {"plate": "p", "dist": "normal(0, 1)"},
        "b": {"plate": "p", "dist": "bernoulli(0.25)"},
        "c": {"plate": "p", "states": ["07", "x"], "table": [0.5, 0.5]},
    }
    values = {"a": np.array([0.0, 2.0]), "b": np.array([True, False]), "c": ["07", "x"]}
    actual = pgmcli.load({"plates": {"p": 2}, "nodes": nodes}).logp(values)
    assert actual == pytest.approx(-2 - np.log(2 * np.pi) + np.log(0.25 * 0.75 * 0.25))


def test_input_array_is_copied_and_indexed_by_plates():
    image = np.arange(6.0).reshape(2, 3)
    nodes = {
        "m": {"plate": ["r", "c"], "dist": "normal(0, 1)"},
        "v": {"dist": "normal(m, 1)", "observed": "i"},
    }
    model = pgmcli.load({"data": {"i": {"plate": ["r", "c"]}}, "nodes": nodes}, {"i": image})
    expected, image[:] = image / 2, 0
    np.testing.assert_allclose(model.fit().mode["m"], expected, atol=1e-9)
    np.testing.assert_allclose(
        model.run().draws("m").mean(axis=(0, 1)), expected, atol=4 * (0.5 / 1000) ** 0.5
    )


def test_int64_keys_and_state_names_are_preserved():
    ids = np.array([2**62 + 1, 2**62 + 2])
    nodes = {"z": {"plate": "d", "states": ["no", "yes"], "table": [0, 1]}}
    result = pgmcli.load({"data": {"d": {"key": "id"}}, "nodes": nodes}, {"d": {"id": ids}}).run()
    assert list(result.summary) == [f"z[{key}]" for key in ids]
    assert (result.draws("z") == "yes").all()


@pytest.mark.parametrize(
    ("table", "pattern"),
    [
        ({"y": [1, "two"]}, "<d>:2: error: `two` in column `y`"),
        ({"y": Y, "x": [1]}, "must have equal lengths"),
        ({"y": []}, "no rows"),
        (Y, "no named columns"),
    ],
)
def test_invalid_table_is_rejected(table, pattern):
    with pytest.raises(pgmcli.InputError, match=pattern):
        pgmcli.load(SPEC, {"d": table})


def test_density_includes_jacobian_and_matches_finite_differences():
    density = pgmcli.load(SPEC, {"d": {"y": Y}}).density()
    points = density.start(3, seed=0)
    s, (log_densities, gradients) = density.nodes(points)["s"], density.logp_and_gradient(points)
    np.testing.assert_allclose(s, np.exp(points[:, 0]))
    np.testing.assert_allclose(log_densities, [compute_log_joint(scale) + np.log(scale) for scale in s])
    np.testing.assert_allclose(
        gradients[:, 0], (density.logp(points + 1e-6) - log_densities) / 1e-6, atol=1e-4
    )
    assert density.logp(points[0]) == pytest.approx(log_densities[0])


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda _: pgmcli.load(SPEC, {"d": {"y": Y}}, set={"t": 1}), "set: error: `t` is not a node"),
        (lambda _: pgmcli.load({**SPEC, "functions": {"f": "f.py:f"}}), "requires `allow_python=True`"),
        (lambda model: model.run(max_time=-1), "max_time:"),
        (lambda model: model.run(max_time=1e-9), "increase `max_time`"),
        (lambda model: model.run(out=__file__), "specify another directory with `out`"),
        (lambda model: model.fit(marginalise="t"), "marginalise: error"),
        (lambda model: model.logp({}), "add `s` to `values`"),
        (lambda model: model.logp({"s": 1, "y": 1}), "values: error: `y` is observed"),
    ],
)
def test_api_errors_name_arguments_instead_of_cli_options(call, pattern):
    with pytest.raises((pgmcli.InputError, pgmcli.UntrustedError), match=pattern) as exc_info:
        call(pgmcli.load(SPEC, {"d": {"y": Y}}))
    assert "--" not in str(exc_info.value)


def test_logp_rejects_masked_value():
    model = pgmcli.load({"plates": {"p": 2}, "nodes": {"a": {"plate": "p", "dist": "normal(0, 1)"}}})
    with pytest.raises(pgmcli.InputError, match="`a`"):
        model.logp({"a": np.ma.array([1.0, 9.0], mask=[False, True])})
