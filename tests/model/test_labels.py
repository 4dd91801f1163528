import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.utils.masked import Masked

import pgmcli
from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.frontend import sources
from pgmcli.results.load import load_run

NFC, NFD = "Z\xfcrich", "Zu\u0308rich"
ORDER_DEPENDENT_NODES = [
    "{value: 'shift(a, groups, fill=0)'}",
    "{value: 'roll(a, groups)'}",
    "{value: 'cumsum(a)'}",
    "{value: 'dct(a)'}",
    "{value: 'index(groups)'}",
    "{value: 'index(copy)'}",
    "{plate: groups, value: [1, 2, 3]}",
    "{plate: groups, dist: 'normal(0, 1)', ordered: groups}",
    "{plate: groups, first: 'normal(0, 1)', dist: 'normal(shift(b, groups), 1)'}",
]


def make_spec(node="1", options=""):
    return f"""
        data: {{rows: {{file: rows.csv, {options}}}}}
        plates: {{groups: {{levels: g}}, copy: {{like: groups}}}}
        nodes:
          a: {{plate: groups, dist: "normal(0, 100)"}}
          y: {{dist: "normal(a[g], 0.01)", observed: y}}
          b: {node}
    """


def make_rows(*labels):
    return "g,y\n" + "".join(f'"{label}",{index}\n' for index, label in enumerate(labels))


def get_error_text(build_test_model, spec, **tables):
    with pytest.raises(InputError) as exc_info:
        build_test_model(spec, **tables)
    return " ".join(f"{diagnostic.message} {diagnostic.hint}" for diagnostic in exc_info.value.diagnostics)


def read_means(directory):
    with Path(directory, "predictions.csv").open() as file:
        return [float(row["mean"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("node", ORDER_DEPENDENT_NODES)
def test_order_dependent_nodes_reject_ambiguous_label_order(build_model, node):
    spec = make_spec(node)
    assert "groups: [0-4, 5-9, 10-14]" in get_error_text(
        build_model, spec, rows=make_rows("0-4", "5-9", "10-14")
    )
    date_rows = make_rows("1/2/2024", "2/1/2024", "3/1/2024")
    assert 'date_format: "%d/%m/%Y"' in get_error_text(build_model, spec, rows=date_rows)
    model = build_model(make_spec(node, 'date_format: "%d/%m/%Y"'), rows=date_rows)
    assert list(model.scope.plates["copy"].labels) == ["2/1/2024", "3/1/2024", "1/2/2024"]


@pytest.mark.parametrize(
    "expected_order",
    [
        "[week2, week10]",
        '["<5", 5-9, 65+]',
        '[under 5, 5-64, ">64"]',
        "[Jan, Feb, Mar]",
        "[Monday, Tuesday, Friday]",
        "[low, medium, high]",
        "[pre, post]",
        "[never, sometimes, always]",
        "[30 min, 1 h, 2 days]",
        "[day 3, week 1, day 10]",
        "[Jan, Feb, Mar, Total]",
        "[Januar 2024, Februar 2024]",
        "[Q4 FY23, Q1 FY24]",
        "[1e-3 M, 1e-2 M]",
        '["−2", "−1", 0]',
        "[Autumn 2023, Spring 2024, Autumn 2024]",
        '["(-Inf,-5]", "(-5,5]", "(5,10]", "(10,Inf]"]',
        '[500-999, "1,000-1,999"]',
    ],
)
def test_error_suggests_natural_sort_order(build_model, expected_order):
    labels = next(csv.reader([expected_order[1:-1]], skipinitialspace=True))
    assert f"groups: {expected_order}" in get_error_text(
        build_model, make_spec("cumsum(a)"), rows=make_rows(*labels)
    )


@pytest.mark.parametrize("labels", ["a B c", "s01 s02 s10", "0.25mg 0.5mg", "Ann Mar May", "2019-20 2020-21"])
def test_lexicographic_order_matching_natural_order_is_accepted(build_model, labels):
    model = build_model(make_spec("cumsum(a)"), rows=make_rows(*labels.split()))
    assert list(model.scope.plates["groups"].labels) == sorted(labels.split())


def test_exchangeable_nodes_accept_any_label_order(build_model):
    model = build_model(make_spec("{plate: groups, value: [1, 1]}"), rows=make_rows("week2", "week10"))
    assert list(model.scope.plates["groups"].labels) == ["week10", "week2"]


def test_array_file_rejects_ambiguous_label_order(build_model):
    spec = make_spec().replace("data: {", "data: {weights: {file: weights.csv, plate: groups}, ")
    assert "the array `weights`" in get_error_text(
        build_model, spec, rows=make_rows("s2", "s10"), weights="1\n2\n"
    )


def test_invalid_date_error_includes_value(build_model):
    rows = make_rows("01/15/2024", "02/15/2023", "unknown")
    assert "`unknown`, which is not a date" in get_error_text(build_model, make_spec("cumsum(a)"), rows=rows)
    french_rows = make_rows("15 janv. 2024", "01 mars 2024")
    assert "which is not a date" in get_error_text(build_model, make_spec("cumsum(a)"), rows=french_rows)
    assert "`strptime` format" in get_error_text(
        build_model, make_spec(options="date_format: dd/mm/yyyy"), rows=rows
    )


def test_cumsum_requires_chronological_date_keys(build_model):
    spec = "data: {rows: {file: rows.csv, key: day}}\nnodes: {total: 'cumsum(y%s)'}"
    rows = "day,site,y\n1/20/2024,a,1\n1/21/2024,a,2\n1/15/2024,b,4\n"
    assert "`1/15/2024` follows `1/21/2024`" in get_error_text(build_model, spec % "", rows=rows)
    assert evaluate_fixed(build_model(spec % ", within=site", rows=rows).nodes["total"].expr).tolist() == [
        1,
        3,
        4,
    ]


def test_dates_compare_chronologically(build_model):
    spec = make_spec(options="where: \"g >= '2024-02-01'\"")
    model = build_model(spec, rows=make_rows("1/15/2024", "10/15/2024", "", "2/1/2024"))
    assert list(model.scope.plates["groups"].labels) == ["2/1/2024", "10/15/2024"]
    assert "date_format" in get_error_text(build_model, spec, rows=make_rows("1/2/2024", "2/1/2024"))


def test_nfc_and_nfd_labels_are_equal(build_model):
    model = build_model(make_spec(f"\"g == '{NFD}'\""), rows=make_rows(NFC, NFD, "Bern"))
    assert list(model.scope.plates["groups"].labels) == ["Bern", NFC]
    assert evaluate_fixed(model.nodes["b"].expr).tolist() == [1, 1, 0]
    assert "is repeated" in get_error_text(build_model, make_spec(options="key: g"), rows=make_rows(NFC, NFD))


@pytest.mark.parametrize(
    "node",
    [
        "{dist: bernoulli(0.5), observed: g == 'yes'}",
        "{dist: bernoulli(0.5), observed: g != 'no'}",
        "{dist: bernoulli(0.5), observed: g == 'absent'}",
        "{dist: bernoulli(0.5), observed: g == 'yes' or g == 'maybe'}",
        "{states: [no, yes], table: [0.5, 0.5], observed: g}",
        "{dist: 'categorical([0.5, 0.5], over=answers)', observed: g}",
    ],
)
def test_na_outcome_is_missing(build_model, node):
    spec = f"data: {{rows: rows.csv}}\nplates: {{answers: {{levels: g}}}}\nnodes:\n  y: {node}"
    model = build_model(spec, rows="g,x\nyes,1\nNA,1\nno,1\n")
    assert evaluate_fixed(model.nodes["y"].observation.missing_mask).tolist() == [0, 1, 0]


def test_na_covariate_is_rejected(build_model):
    spec = "data: {rows: rows.csv}\nnodes:\n  s: g\n  y: {dist: \"normal(s == 'M', 1)\", observed: y}"
    assert "is missing (`NA`)" in get_error_text(build_model, spec, rows=make_rows("M", "NA", "F"))


def test_na_is_valid_group_label(build_model):
    rows = make_rows("US", "NA")
    model = build_model(make_spec("\"g == 'US'\""), rows=rows)
    assert list(model.scope.plates["groups"].labels) == ["NA", "US"]
    keyed_model = build_model(make_spec(options="key: g, where: not is_missing(g)"), rows=rows)
    assert list(keyed_model.scope.plates["rows"].labels) == ["US", "NA"]
    filtered_model = build_model(make_spec(options="where: not is_missing(g)"), rows=rows)
    assert list(filtered_model.scope.plates["groups"].labels) == ["US"]
    spec = "data: {rows: rows.csv}\nnodes:\n  y: {dist: bernoulli(0.5), observed: g == 'NA'}"
    assert evaluate_fixed(build_model(spec, rows=rows).nodes["y"].observation.values).tolist() == [0, 1]


def test_predict_reuses_label_matching_rules_from_fit(write_spec, pgm):
    write_spec(make_spec(), rows=make_rows("a", "007", "8"), new=make_rows("007", "8.0", "8", "7"))
    pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
    pgm("predict", "fit", "--data", "rows=new.csv", "--out", "new")
    assert read_means("new")[:3] == pytest.approx([1, 2, 2], abs=0.01)
    with Path("new/predictions.csv").open() as file:
        assert float(list(csv.DictReader(file))[3]["sd"]) == pytest.approx(100, rel=0.1)


def test_predict_reuses_date_format(write_spec, pgm):
    spec = make_spec(options='date_format: "%d/%m/%Y"')
    write_spec(spec, rows=make_rows("1/2/2024", "2/1/2024"), new=make_rows("2024-01-02", "2024-02-01"))
    pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
    pgm("predict", "fit", "--data", "rows=new.csv", "--out", "new")
    assert read_means("new") == pytest.approx([1, 0], abs=0.01)


def test_predict_rejects_unknown_label_in_comparison(write_spec, pgm):
    spec = """
        data: {rows: rows.csv}
        nodes:
          b: normal(0, 10)
          y: {dist: "normal(b * (g == 'M' or g == 'X'), 1)", observed: y}
    """
    write_spec(spec, rows=make_rows("F", "M"), unseen=make_rows("F", "Male"), named=make_rows("X", "F"))
    pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
    output = pgm("predict", "fit", "--data", "rows=unseen.csv", status=2)
    assert "`Male`" in output
    assert "unseen.csv:3" in output
    pgm("predict", "fit", "--data", "rows=named.csv")


@pytest.mark.parametrize("labels", [("2/15/2024", "10/15/2024", "02/15/2024"), ("week2", "week10", "week3")])
def test_results_without_label_rules_retain_lexicographic_order(write_spec, pgm, monkeypatch, labels):
    write_spec(make_spec("cumsum(a)"), rows=make_rows(*labels), new=make_rows(*labels))
    with monkeypatch.context() as patch:  # older versions sorted labels lexicographically
        patch.setattr("pgmcli.data.table.make_levels", lambda texts, _: (sorted(texts), {}))
        patch.setattr(sources, "OrderOrigin", lambda *_, **__: None)
        pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
    run_metadata = json.loads(Path("fit/run.json").read_text())
    del run_metadata["label_rules"]
    Path("fit/run.json").write_text(json.dumps(run_metadata))
    assert list(load_run(Path("fit"), allow_python=False).model.scope.plates["groups"].labels) == sorted(
        labels
    )
    pgm("predict", "fit", "--data", "rows=new.csv", "--out", "new")
    np.testing.assert_allclose(read_means("new"), [0, 1, 2], atol=0.01)


@pytest.mark.parametrize(
    ("labels", "date_format"),
    [
        (["12/23", "01/24"], "%m/%y"),
        (["12.2023", "01.2024"], "%m.%Y"),
        (["15012024", "03022024"], "%d%m%Y"),
        (["X2.3.2024", "X1.2.2025"], "X%m.%d.%Y"),
        (["10:00 15/01/2024", "09:00 03/02/2024"], "%H:%M %d/%m/%Y"),
    ],
)
def test_unrecognised_dates_require_date_format(build_model, labels, date_format):
    rows = make_rows(*labels)
    assert "`date_format`" in get_error_text(build_model, make_spec("cumsum(a)"), rows=rows)
    model = build_model(make_spec("cumsum(a)", f'date_format: "{date_format}"'), rows=rows)
    assert list(model.scope.plates["groups"].labels) == labels


@pytest.mark.parametrize("in_memory", [True, False])
def test_ordered_categories_must_match_plate_order(write_spec, in_memory):
    def load_model(categories, node):
        write_spec(make_spec(node))
        dataframe = pd.DataFrame(
            {"g": pd.Categorical(["egg", "adult"], categories, ordered=True), "y": [1, 2]}
        )
        dataframe.to_parquet("rows.parquet")
        return pgmcli.load("spec.yaml", {"rows": dataframe if in_memory else "rows.parquet"})

    with pytest.raises(InputError, match=r"groups: \[egg, adult\]"):
        load_model(["egg", "larva", "adult"], "cumsum(a)")
    expected_logp = load_model(["egg", "larva", "adult"], "1").logp({"a": [2, 1]})
    assert load_model(["adult", "egg"], "cumsum(a)").logp({"a": [2, 1]}) == pytest.approx(expected_logp)


@pytest.mark.parametrize(
    "values",
    [
        [0.1, pd.NA],
        [0.1, pd.NaT],
        [0.1, "<NA>"],
        pd.array([0.1, None], dtype="Float32"),
        np.float32([0.1, -99.9]),
        Masked(np.array([0.1, 5]) * units.m, mask=[False, True]),
    ],
)
def test_nulls_in_mapping_spec_are_missing_values(values):
    nodes = {"a": "normal(0, 1)", "y": {"dist": "normal(a, 1)", "observed": "y"}}
    model = pgmcli.load({"data": {"rows": {"values": {"y": values}, "missing": [-99.9]}}, "nodes": nodes})
    assert model.logp({"a": 0}) == pytest.approx(-np.log(2 * np.pi) - 0.005, abs=1e-12)


def test_column_pattern_matches_any_unicode_form(build_model):
    spec = make_spec().replace("{like: groups}", f"{{columns: {NFC}*}}")
    model = build_model(spec, rows=f"g,y,{NFD}1,{NFC}2\na,1,2,3\n")
    assert list(model.scope.plates["copy"].labels) == [f"{NFD}1", f"{NFC}2"]


def test_missing_value_hint_suggests_declaring_na_as_label(build_model):
    spec = make_spec("{dist: \"normal(sex == 'M', 1)\", observed: y}")
    rows = "g,y,sex\na,1,M\nb,2,NA\n"
    assert "`levels: sex`" in get_error_text(build_model, spec, rows=rows)
    model = build_model(spec.replace("{like: groups}", "{levels: sex}"), rows=rows)
    assert list(model.scope.plates["copy"].labels) == ["M", "NA"]


def test_results_without_label_rules_reject_period_columns(write_spec, pgm):
    write_spec(make_spec(), rows=make_rows("648", "649"))  # ordinals of periods 2024-01 and 2024-02
    pd.DataFrame({"g": pd.period_range("2024-01", periods=2, freq="M")}).to_parquet("new.parquet")
    pgm("run", "spec.yaml", "--out", "fit", "--no-plots")
    run_metadata = json.loads(Path("fit/run.json").read_text())
    del run_metadata["label_rules"]
    Path("fit/run.json").write_text(json.dumps(run_metadata))
    assert "`pandas.period`" in pgm("predict", "fit", "--data", "rows=new.parquet", status=2)
