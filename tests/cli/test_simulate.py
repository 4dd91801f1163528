import json
from pathlib import Path

import numpy as np
import pytest

LINE_SPEC = """
    data: {points: points.csv}
    nodes:
      level: normal(0, 10)
      slope: normal(0, 5)
      y: {dist: "normal(level + slope * x, e)", observed: y}
"""
POINTS = "x,y,e\n1,3,0.5\n2,4,0.25\n3,,\n4,5,1\n"


def read_columns(path="fake/points.csv"):
    return np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")


def read_truth():
    return json.loads(Path("fake/truth.json").read_text())


@pytest.fixture
def run_simulation(write_spec, pgm):
    def run_simulation(spec, *options, status=0, **tables):
        path = write_spec(spec, **tables)
        return pgm("simulate", path, "--out", "fake", "--no-plots", *options, status=status)

    return run_simulation


def assert_standard_normal(z):
    assert abs(z.mean()) < 4 / len(z) ** 0.5
    assert abs(z.std() - 1) < 4 / (2 * len(z)) ** 0.5


def test_resampled_rows_have_standard_normal_residuals(run_simulation, pgm):
    run_simulation(LINE_SPEC, "--size", "points=4000", points=POINTS)
    rows, true_values = read_columns(), read_truth()
    assert np.array_equal(np.isnan(rows["y"]), rows["x"] == 3)
    rows = rows[rows["x"] != 3]
    assert len(rows) == 3000
    assert_standard_normal((rows["y"] - true_values["level"] - true_values["slope"] * rows["x"]) / rows["e"])
    pgm("check", "spec.yaml", "--data-dir", "fake")


def test_simulation_is_seeded_and_true_values_have_finite_logp(write_spec, pgm):
    spec = write_spec(LINE_SPEC, points="x,y,e\n1,3,0.5\n2,4,0.25\n")
    pgm("simulate", spec, "--out", "fake")
    assert Path("fake/prior_predictive.png").read_bytes().startswith(b"\x89PNG")
    initial_truth = read_truth()
    assert pgm("logp", spec, "--data-dir", "fake", "--at", "fake/truth.json", "--json")["logp"] > -30
    pgm("simulate", spec, "--out", "fake", "--no-plots")
    assert read_truth() == initial_truth
    pgm("simulate", spec, "--out", "fake", "--no-plots", "--seed", 1)
    assert read_truth() != initial_truth


def test_simulation_preserves_labels_and_inverts_observed_expression(run_simulation):
    spec = """
        data:
          points: {file: points.csv, key: id, columns: {y: flux (mJy), g: 3}}
        plates: {group: {levels: g}}
        nodes:
          mu: {plate: group, dist: "normal(0, 1)"}
          z: {dist: "normal(mu[g], 1e-9)", observed: 2 - log(y / 10)}
    """
    run_simulation(spec, points="id,flux (mJy),set\n007,1,01\nb,2,1\n")
    header, *rows = (line.split(",") for line in Path("fake/points.csv").read_text().splitlines())
    assert header[:2] == ["id", "flux (mJy)"]
    assert [(row[0], row[2]) for row in rows] == [("007", "01"), ("b", "1")]
    assert [2 - np.log(float(row[1]) / 10) for row in rows] == pytest.approx(read_truth()["mu"], abs=1e-7)


def test_upper_limit_censors_only_draws_below_threshold(run_simulation):
    spec = """
        data: {points: points.csv}
        nodes:
          y: {dist: "normal(0, 1)", lower: 0, observed: y, is_upper_limit: not seen}
    """
    run_simulation(spec, "--size", "points=2000", points="y,seen\n0.6745,0\n")
    rows, draws = read_columns(), np.array(read_truth()["y"])
    assert draws.min() > 0
    assert np.array_equal(rows["y"], np.maximum(draws, 0.6745))
    assert np.array_equal(rows["seen"], draws > 0.6745)
    assert abs(rows["seen"].mean() - 0.5) < 4 * 0.5 / 2000**0.5


def test_selection_redraws_rows_with_their_latents(run_simulation):
    spec = """
        data: {points: points.csv}
        nodes:
          t: {plate: points, dist: "normal(0, 1)"}
          y: {dist: "normal(t, 1)", observed: y}
          kept: {selects: y > 0}
    """
    run_simulation(spec, "--size", "points=4000", points="y\n1\n")
    assert read_columns()["y"].min() > 0
    assert abs(np.mean(read_truth()["t"]) - np.pi**-0.5) < 4 / 4000**0.5
    assert "selection `kept` rejected a row" in run_simulation(
        spec.replace("y > 0", "y > 50"), status=2, points="y\n51\n"
    )


def test_autoregression_continues_from_initial_values(run_simulation):
    spec = """
        data: {points: points.csv}
        nodes:
          y: {dist: "normal(0.9 * shift(y, points, fill=0), 1)", observed: y, when: index(points) > 1}
    """
    run_simulation(spec, "--size", "points=1000", points="y\n100\n")
    y = read_columns()["y"]
    assert y[0] == 100
    assert_standard_normal(y[1:] - 0.9 * y[:-1])


def test_vector_elements_are_written_to_source_columns(run_simulation):
    spec = """
        data: {points: points.csv}
        plates: {band: [g, r]}
        nodes:
          y:
            dist: mvnormal(stack([0, 5], band), stack([[1, 0.8], [0.8, 1]], band, band), over=band)
            observed: columns(band)
    """
    run_simulation(spec, "--size", "points=2000", points="r,g\n1,2\n")
    rows = read_columns()
    assert_standard_normal(rows["g"])
    assert_standard_normal((rows["r"] - 5 - 0.8 * rows["g"]) / 0.6)


@pytest.mark.parametrize("site_count", [400, 6000], ids=["exact", "swept"])
def test_markov_field_is_sampled_and_written_as_array(run_simulation, tmp_path, site_count):
    spec = """
        data:
          seen: {file: seen.npy, plate: [site]}
        nodes:
          j: 0.7
          spin: {plate: site, states: [-1, 1]}
          y: {dist: "normal(spin, 1)", observed: seen}
        factors:
          bond: {plate: site, log: "j * spin * roll(spin, site)"}
    """
    np.save(tmp_path / "seen.npy", np.zeros(site_count))
    output = run_simulation(spec)
    assert ("Gibbs sweeps" in output) == (site_count > 400)
    spins = np.array(read_truth()["spin"], float)
    assert abs(np.mean(spins * np.roll(spins, 1)) - np.tanh(0.7)) < 4 / site_count**0.5
    assert_standard_normal(np.load("fake/seen.npy") - spins)


def test_inline_state_table_is_written_to_csv(run_simulation):
    spec = """
        data:
          days: {values: {sky: [dry, dry]}}
        nodes:
          sky: {states: [dry, wet], table: [1e-12, 1], observed: sky}
    """
    assert "--data days=fake/days.csv" in run_simulation(spec)
    assert Path("fake/days.csv").read_text() == "sky\nwet\nwet\n"


@pytest.mark.parametrize(
    ("substring", "replacement", "message"),
    [
        ("normal(0, 5)", "flat()", "`slope` has an improper prior"),
        ("observed: y", "observed: y - x", "cannot be solved for a column"),
        ("slope * x", "slope * points.y", "which the model also reads"),
        ("    nodes:", "    factors: {pull: {log: -slope ** 2}}\n    nodes:", "the factor `pull`"),
        ("normal(0, 5)", "lognormal(1000, 1)", "`slope` cannot be drawn"),
    ],
)
def test_unsupported_model_is_rejected(run_simulation, substring, replacement, message):
    assert message in run_simulation(
        LINE_SPEC.replace(substring, replacement), status=2, points="x,y,e\n1,3,0.5\n2,4,1\n"
    )
    assert not Path("fake").exists()


def test_draws_excluded_by_table_filter_are_rejected(run_simulation):
    spec = """
        data:
          points: {file: points.csv, where: y > 0}
        nodes:
          y: {dist: "normal(0, 1)", observed: y}
    """
    assert "would change when the files are read back" in run_simulation(
        spec, "--size", "points=50", status=2, points="y\n1\n"
    )


def test_input_data_is_not_overwritten(write_spec, pgm):
    assert "would overwrite `points.csv`" in pgm(
        "simulate", write_spec(LINE_SPEC, points=POINTS), "--out", ".", status=2
    )
    assert Path("points.csv").read_text() == POINTS


INTEGRAL_SPEC = """
    data: {points: points.csv}
    nodes:
      k: normal(1, 0.01)
      y: {dist: "normal(integrate(F, u, 0, x), 0.001)", observed: y}
"""


def test_quadrature_is_refined_at_true_values(run_simulation):
    run_simulation(INTEGRAL_SPEC.replace("F", "cos(k * u)"), points="x,y\n1,0\n100,0\n")
    k, table = read_truth()["k"], read_columns()
    assert np.abs(table["y"] - np.sin(k * table["x"]) / k).max() < 5 * 0.001


def test_unconverged_quadrature_is_rejected(run_simulation):
    output = run_simulation(INTEGRAL_SPEC.replace("F", "sqrt(abs(u - 5 * k))"), points="x,y\n9,0\n", status=2)
    assert "changes when the quadrature points are doubled" in output


def test_formula_like_labels_and_headers_round_trip(pgm, write_spec):
    spec = """
        data: {t: {file: t.csv, columns: {g: =group}}}
        nodes:
          a: normal(0, 1)
          y: {dist: "normal(a + 100 * (g == '-ve'), 1)", observed: y}
    """
    pgm("simulate", write_spec(spec, t="=group,y\n-ve,0\n+ve,0\n"), "--out", "made")
    assert Path("made/t.csv").read_text().startswith("'=group,y\n'-ve,")
    assert pgm("logp", "spec.yaml", "--data-dir", "made", "a=0", "--json")["logp"] > -50


def test_truth_file_records_overrides_and_is_accepted_by_logp(run_simulation, pgm):
    run_simulation(LINE_SPEC, "--set", "slope=0.5", points="x,y,e\n1,3,0.5\n2,4,0.25\n")
    assert read_truth()["slope"] == 0.5
    logp_command = ["logp", "spec.yaml", "--data-dir", "fake", "--at", "fake/truth.json"]
    assert (
        pgm(*logp_command, "--json")["terms"]["y"]
        == pgm(*logp_command, "--set", "slope=0.5", "--json")["terms"]["y"]
    )
    assert "`slope` is fixed" in pgm(*logp_command, "--set", "slope=0.6", status=2)
    run_simulation(LINE_SPEC, "--set", "slope=level * x")
    assert read_truth()["slope"] == pytest.approx([read_truth()["level"], 2 * read_truth()["level"]])
    pgm(*logp_command, "--set", "slope=level * x")


def test_oversized_product_is_rejected_before_generating_rows(run_simulation, monkeypatch):
    spec = """
        data: {t: t.csv}
        plates: {k: 100}
        nodes:
          w: {plate: k, dist: "normal(0, 1)"}
          y: {dist: "normal(sum(exp(x * w), k), 1)", observed: y}
    """
    monkeypatch.setattr("pgmcli.api.simulate.write_data", None)
    assert "5,000,000,000 elements" in run_simulation(
        spec, "--size", "t=50000000", status=2, t="x,y\n1,2\n2,3\n"
    )


CENSORED_SPEC = """
    data: {points: points.csv}
    nodes:
      code: 0
      lost: status == code
      y: {dist: "normal(0, 1)", observed: y, is_lower_limit: "CONDITION"}
"""


@pytest.mark.parametrize(
    ("condition", "censored_code", "measured_code"),
    [
        ("status == 0", "0", "1"),
        ("status != 2", "1", "2"),
        ("not status", "0", "2"),
        ("status < 1", "0", "3"),
        ("0 == points.status", "0", "1"),
        ("lost", "0", "1"),
        ("1 - (status == 2)", "1", "2"),
        ("status == 'censored'", "censored", "died"),
        ("status != 'died'", "censored", "died"),
        ("not (status == 'died' or status == 'ill')", "alive", "ill"),
        ("status == 'yes'", "yes", "no"),
        ("status == 'TRUE'", "TRUE", "FALSE"),
    ],
)
def test_censoring_flag_preserves_column_coding(run_simulation, condition, censored_code, measured_code):
    spec = CENSORED_SPEC.replace("CONDITION", condition)
    if condition != "lost":
        spec = spec.replace("lost: status == code", "")
    run_simulation(spec, points="y,status\n" + f"0,{censored_code}\n" * 40 + f"0,{measured_code}\n")
    rows = [line.split(",") for line in Path("fake/points.csv").read_text().splitlines()[1:-1]]
    assert [status for _, status in rows] == [
        censored_code if y >= 0 else measured_code for y in read_truth()["y"][:-1]
    ]
    assert {status for _, status in rows} == {censored_code, measured_code}


def test_upper_and_lower_limits_share_flag_column(run_simulation):
    spec = """
        data: {points: points.csv}
        nodes:
          y: {dist: "normal(0, 1)", observed: y, is_upper_limit: side == -1, is_lower_limit: side == 1}
    """
    run_simulation(spec, points="y,side\n" + "0,-1\n0,1\n" * 20)
    original_flags = np.tile([-1, 1], 20)
    assert np.array_equal(
        read_columns()["side"], np.where(np.sign(read_truth()["y"]) == original_flags, original_flags, 0)
    )


@pytest.mark.parametrize(
    ("cells", "probability", "expected"),
    [
        ("yes no unsure no", 1, "yes yes yes yes"),
        ("yes no unsure no", 0, "no no unsure no"),
        ("no no", 1, "yes yes"),
        ("no NA yes", 1, "yes  yes"),
        ("yes yes", 0, "not_yes not_yes"),
    ],
)
@pytest.mark.parametrize(
    "node",
    [
        """{dist: "bernoulli(P)", observed: "cured == 'yes'"}""",
        """{states: [ill, well], table: [1 - P, P], observed: "where(cured == 'yes', 'well', 'ill')"}""",
    ],
    ids=["number", "states"],
)
def test_observed_comparison_is_written_as_labels(run_simulation, node, cells, probability, expected):
    spec = "data: {points: points.csv}\nnodes:\n  y: " + node.replace("P", str(probability))
    run_simulation(spec, points="id,cured\n1,\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    actual = [line.split(",")[1] for line in Path("fake/points.csv").read_text().splitlines()[1:]]
    assert actual == ["", *(cell.replace("_", " ") for cell in expected.split(" "))]


def test_observed_array_condition_is_inverted(run_simulation, tmp_path):
    spec = """
        data: {image: {file: image.npy, plate: [row, col]}}
        nodes:
          y: {plate: [col, row], dist: "bernoulli(index(row) == 1)", observed: image > 100}
    """
    np.save(tmp_path / "image.npy", [[0, 255, 0], [255, 0, 0]])
    run_simulation(spec)
    assert np.load("fake/image.npy").tolist() == [[255, 255, 255], [0, 0, 0]]


@pytest.mark.parametrize("options", [(), ("--size", "points=3")])
def test_unsampled_label_remains_plate_level(run_simulation, pgm, options):
    spec = """
        data: {points: points.csv}
        plates: {word: {levels: y}}
        nodes:
          p: {plate: word, dist: "dirichlet(1, over=word)"}
          y: {dist: "categorical(p, over=word)", observed: y}
    """
    labels = ["007", "7", "null", "é", *(f"w{letter}" for letter in "abcdefghijklmnop")]
    run_simulation(spec, *options, points="y\n" + "\n".join(labels) + "\n")
    sampled_labels = Path("fake/points.csv").read_text().split()[1:]
    assert len(set(sampled_labels)) < len(labels)
    probabilities = dict(zip(sorted(labels), read_truth()["p"], strict=True))
    terms = pgm("logp", "spec.yaml", "--data-dir", "fake", "--at", "fake/truth.json", "--json")["terms"]
    assert terms["y"] == pytest.approx(sum(np.log(probabilities[label]) for label in sampled_labels))
    pgm("simulate", "spec.yaml", "--data-dir", "fake", "--out", "second", "--no-plots")
    pgm("logp", "spec.yaml", "--data-dir", "second", "--at", "second/truth.json")


@pytest.mark.parametrize("upper_flag", ["y <= 0", "y == 0", "0 >= y"])
def test_threshold_flag_censors_all_out_of_range_draws(run_simulation, upper_flag):
    spec = f"""
        data: {{points: points.csv}}
        nodes:
          y: {{dist: "normal(0.5, 1)", observed: y, is_upper_limit: {upper_flag}, is_lower_limit: y >= end}}
    """
    run_simulation(spec, "--size", "points=400", points="y,end\n0.5,1\n0.5,2\n")
    rows = read_columns()
    assert np.all((rows["y"] >= 0) & (rows["y"] <= rows["end"]))
    assert np.mean(rows["y"] == 0) == pytest.approx(0.3085, abs=0.09)
    assert np.mean(rows["y"] == rows["end"]) == pytest.approx((0.3085 + 0.0668) / 2, abs=0.08)
