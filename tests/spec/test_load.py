import dataclasses
import random
from pathlib import Path

import pytest

from pgmcli import limits
from pgmcli.errors import Diagnostics, InputError, Location
from pgmcli.spec import load_spec
from pgmcli.spec.expression.ast import Name, StringLiteral, walk_ast
from pgmcli.spec.records import Overrides, SamplerSpec

FULL_SPEC = (Path(__file__).parent / "everything.yaml").read_text(encoding="utf-8")
MINIMAL_SPEC = "nodes: {a: 1}\n"
DISCRETE_SPEC = "nodes:\n  a:\n    states: [h, t]\n"


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, diagnostics=None, allow_python=True, **overrides):
        path = tmp_path / "spec.yaml"
        path.write_bytes(text.encode())
        collector = diagnostics or Diagnostics()
        spec = load_spec(path, Overrides(allow_python=allow_python, **overrides), collector)
        if diagnostics is None:
            collector.raise_errors()
        return spec

    return load_text


def get_texts(tokens):
    return [token.text for token in tokens]


def strip_locations(record):
    """Return `record` as nested lists, with source locations and paths replaced by None."""
    if isinstance(record, Location | Path):
        return None
    if dataclasses.is_dataclass(record):
        return type(record), [
            strip_locations(getattr(record, field.name)) for field in dataclasses.fields(record)
        ]
    if isinstance(record, dict):
        return [(key, strip_locations(value)) for key, value in record.items()]
    return list(map(strip_locations, record)) if isinstance(record, tuple) else record


def test_data_plates_and_functions_are_parsed(load_text, tmp_path):
    spec = load_text(FULL_SPEC)
    assert (spec.text, spec.title) == (FULL_SPEC, "All: of it")
    assert spec.data["homes"].path == tmp_path / "tables/homes.csv"
    assert get_texts(spec.data["counties"].columns.values()) == ["log U (ppm)", "2"]
    assert spec.data["counties"].missing == ("-99", "")
    assert [get_texts(cells) for cells in spec.data["schools"].values.values()] == [["007", "no"], ["28", ""]]
    assert spec.data["noisy"].mask_path == tmp_path / "seen.png"
    assert spec.plates["component"].size == 10
    assert get_texts(spec.plates["band"].labels) == ["g", "no", "12:30"]
    assert get_texts(spec.plates["county"].levels) == ["homes.county", "counties.county"]
    assert (spec.functions["sed"].path, spec.functions["sed"].attribute) == (
        tmp_path / "code/models.py",
        "sed",
    )


def test_node_fields_are_parsed(load_text):
    nodes = load_text(FULL_SPEC).nodes
    assert nodes["on"].short.value == 0.001
    assert nodes["grid"].value.items[1].items[1].function.name == "f"
    assert (nodes["mu"].marginalise, nodes["mu"].label, nodes["mu"].upper.value) == (False, r"$\mu$", 9)
    assert (get_texts(nodes["nu"].plate), nodes["nu"].upper.value) == (["component"], 5)
    assert isinstance(nodes["level"].observed, StringLiteral)
    assert [get_texts(row.states) for row in nodes["grade"].table] == [["very low", "-1"], ["high", "1"]]


def test_edges_factors_sampler_report_and_expect_are_parsed(load_text):
    spec = load_text(FULL_SPEC)
    edges = [(edge.tail.text, edge.head.text, edge.is_directed) for edge in spec.edges]
    assert edges == [("level", "grade", True), ("grade", "spin", False)]
    assert spec.factors["friends"].table[0].entries[0].value == 30
    assert not spec.factors["pull"].normalise
    assert spec.sampler == SamplerSpec("nuts", 12345678901234567890, 2000, 0.5)
    assert (get_texts(spec.report.save), spec.report.threshold, spec.report.plot.log) == (["grid"], 0, ("y",))
    assert (spec.expect[0].text, spec.expect[0].probability) == ("on > 0", 0.95)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "scalar",
    [
        "σ + ab*a",
        "σ +\n\n     ab\n    * a  # a",
        "'σ + ab[''a''] * a'",
        "'''a'' == σ + ab * a'",
        '"σ +\\tab[\\"a\\"] \\x2a\\\n    a"',
        ">-  # σ\n    σ +\n      ab\n\n    * a",
        "|\n    σ + ab\n    * a\n",
        "&ab σ + ab * a",
        "&ab 'σ + ab * a'",
    ],
)
def test_identifier_locations_are_correct_in_all_scalar_styles(load_text, scalar, line_end):
    text = f"nodes:\n  λ: {scalar}\n  b: 1\n"
    syntax = load_text(text.replace("\n", line_end)).nodes["λ"].short
    locations = [node.location for node in walk_ast(syntax) if isinstance(node, Name)]
    actual = [
        text.split("\n")[location.line - 1][location.column - 1 :][: location.length]
        for location in locations
    ]
    assert actual == ["σ", "ab", "a"]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("# to do\n", None, "no nodes"),
        ("nodes:\n  - a: 1\n", 2, "must be a mapping"),
        ("node:\n  a: 1\n", 1, "did you mean `nodes`"),
        ("nodes:\n  a: 1\n\tb: 2\n", 3, "not tabs"),
        ("nodes:\n  a ~ normal(0, 1)\n  b: 1\n", 2, "with a colon"),
        ("nodes:\n  b: 1\n  a ~ normal(0, 1)\n", 3, "with a colon"),
        ("nodes:\n  b: 1\n  a:2\n  c: 1\n", 3, "space after the colon"),
        ("nodes:\n  a: [1, 2] * b\n", 2, "double quotes"),
        ("nodes:\n  a: {value: b[1]}\n", 2, "double quotes"),
        ("nodes:\n  a: {dist: normal(0, 10)}\n", 2, "at the comma"),
        ("nodes:\n  a: {dist: student_t(1, 1, 1, 1)}\n", 2, "at the comma"),
        ("nodes:\n  a: [f(0, 10), 1]\n", 2, "at the comma"),
        ("nodes:\n  a: !!str 1\n", 2, "tag"),
        ("nodes:\n  a: &a [*a]\n", 2, "alias"),
        ("nodes:\n  a: 1\x07\n" + "# a comment\n" * 10, 2, r"U\+0007"),
        (MINIMAL_SPEC + "---\n" + MINIMAL_SPEC, 2, "second YAML document"),
        ("nodes:\n  a: 1\n  a: 2\n", 3, "first defined on line 2"),
        ("nodes:\n  a:\n", 2, "empty"),
        ("nodes:\n  a: 1\n  b-c: 1\n", 3, "not a valid name"),
        ("nodes:\n  a:\n    dsit: f()\n    lower: 0\n", 3, "did you mean `dist`"),
        ("nodes:\n  a:\n    dist: f()\n    value: 1\n", 4, "cannot be combined with `dist`"),
        ("nodes:\n  a:\n    value: 1\n    observed: y\n", 4, "cannot be combined with `value`"),
        ("nodes:\n  a:\n    dist: f()\n    when: x\n", 4, "requires `observed`"),
        ("nodes:\n  a:\n    dist: f()\n  observed: y\n", 4, "key of `a`"),
        ("nodes:\n  a:\n    dist: f()\n  lower: 0\n", 4, "key of `a`"),
        ("nodes:\n  a: f()\n  observed: y\n", 3, "key of `a`"),
        ("nodes:\n  a:\n  dist: f()\n  observed: y\n", 2, "indent its keys"),
        ("nodes:\n  a: f()\n    lower: 0\n", 3, "separate `dist:` or `value:` line"),
        ("nodes:\n  a:\xa01\n  b: 2\n", 2, "no-break space"),
        ("nodes:\n  a:\n    table: [1]\n", 3, "requires `states`"),
        ("nodes:\n  a:\n    states: [h, h]\n", 3, "repeated"),
        (DISCRETE_SPEC + "    given: b\n", 4, "requires `table`"),
        (DISCRETE_SPEC + "    table: [1]\n", 4, "expected 2, got 1"),
        (DISCRETE_SPEC + "    table: {h: [1, 0]}\n", 4, "require `given`"),
        (DISCRETE_SPEC + "    given: [b, c]\n    table:\n      h: [1, 0]\n", 6, "one state for each"),
        (
            DISCRETE_SPEC + "    given: [b, c]\n    table:\n      h,t: [1, 0]\n      h, t: [1, 0]\n",
            7,
            "repeated",
        ),
        (MINIMAL_SPEC + "factors: {f: {over: [a, b], table: {h, t: 3}}}", 2, "quote the states"),
        (MINIMAL_SPEC + "factors: {f: {table: {h: 3}}}", 2, "requires `over`"),
        (MINIMAL_SPEC + "plates: {p: 2.5}", 2, "must be an integer"),
        (MINIMAL_SPEC + "plates: {p: 0}", 2, "at least 1"),
        (MINIMAL_SPEC + "plates: {p: 200000001}", 2, "limit"),
        (MINIMAL_SPEC + "plates: {p: {levels: x, like: q}}", 2, "cannot be combined with"),
        (MINIMAL_SPEC + "data: {t: {key: x}}", 2, "requires `file`"),
        (MINIMAL_SPEC + "data: {t: {file: f, plate: p, key: x}}", 2, "only to a table"),
        (MINIMAL_SPEC + "data: {t: {values: {x: [1, 2], y: [1]}}}", 2, "different lengths"),
        (MINIMAL_SPEC + "data: {t: {values: {x: []}}}", 2, "contains no rows"),
        (MINIMAL_SPEC + "edges: [a <- b]", 2, "an edge must have the form"),
        (MINIMAL_SPEC + "functions: {f: models.py}", 2, "file.py:function"),
        (MINIMAL_SPEC + "sampler: {method: nut}", 2, "did you mean `nuts`"),
        (MINIMAL_SPEC + "sampler: {seed: -1}", 2, "at least 0"),
        (MINIMAL_SPEC + "sampler: {ess: 0}", 2, "above 0"),
        (MINIMAL_SPEC + "report: {threshold: half}", 2, "a number"),
        (MINIMAL_SPEC + "expect: [{that: a > 0, probability: 95}]", 2, "at most 1"),
    ],
)
def test_single_error_yields_single_diagnostic(load_text, text, line, message):
    with pytest.raises(InputError, match=message) as exc_info:
        load_text(text)
    assert [diagnostic.location.line for diagnostic in exc_info.value.diagnostics] == [line]


def test_spec_key_is_valid_node_name(load_text):
    spec = load_text(
        "nodes:\n  a:\n    dist: f(lower)\n  lower: 0\n  b: {}\n  value: 1\n  observed: {value: 2}\n"
    )
    assert list(spec.nodes) == ["a", "lower", "b", "value", "observed"]


def test_loader_recovers_and_collects_all_diagnostics(load_text):
    diagnostics = Diagnostics()
    spec = load_text("nodes:\n  a: 1 +\n  b: 2\n  c: {dost: x}\nplates: {p: 0}\ndata: {t: []}\n", diagnostics)
    assert sorted(diagnostic.location.line for diagnostic in diagnostics.entries) == [2, 4, 5, 6]
    assert [node.is_invalid for node in spec.nodes.values()] == [True, False, True]
    assert spec.plates["p"].is_invalid and spec.data["t"].is_invalid


def test_functions_are_not_loaded_without_allow_python(load_text):
    diagnostics = Diagnostics()
    spec = load_text("functions: {f: m.py:f}\nnodes: {a: f(1), b: 1}\n", diagnostics, allow_python=False)
    assert [
        "--allow-python" in diagnostic.format_options().message for diagnostic in diagnostics.entries
    ] == [True]
    assert (spec.functions, spec.nodes["a"].is_invalid, spec.nodes["b"].is_invalid) == ({}, True, False)


def build_nested_aliases(leaf, depth, width):
    lines = [f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(depth)]
    return "\n".join(["nodes:", f"  a0: &a0 {leaf}", *lines])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * (limits.MAX_SPEC_BYTES + 1), "10 MB"),
        ("[" * 1_000_000, "50 levels"),
        ("- " * 1_000_000, "50 levels"),
        (build_nested_aliases("1", 60, 1), "50 levels"),
        (build_nested_aliases("1", 10, 10), "1,000,000 values"),
        (build_nested_aliases("x" * 2000, 4, 10), "10 MB"),
    ],
    ids=range(6),
)
def test_size_and_depth_limits_are_enforced(load_text, text, limit):
    with pytest.raises(InputError, match=f"limit of {limit}"):
        load_text(text)


def test_missing_spec_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot read the spec"):
        load_spec(tmp_path / "absent.yaml", Overrides(), Diagnostics())


def test_overrides_are_applied_and_serialised(load_text):
    spec = load_text(
        FULL_SPEC,
        data={"schools": Path("new.csv")},
        data_dir=Path("made"),
        nodes={"mu": "cauchy(0, 5)", "on": "2", "grade": "A"},
        sampler={"seed": 3, "max_time": 1e-5},
    )
    schools, mu = spec.data["schools"], spec.nodes["mu"]
    assert (schools.path, schools.values, schools.key.text) == (Path("new.csv"), None, "id")
    assert (spec.data["homes"].path, spec.data["noisy"].mask_path) == (
        Path("made/homes.csv"),
        Path("made/seen.png"),
    )
    assert (mu.short.function.name, mu.dist, mu.is_overridden, get_texts(mu.plate)) == (
        "cauchy",
        None,
        True,
        ["component"],
    )
    assert mu.short.location.file == "--set"
    assert spec.nodes["nu"].dist.function.name == "normal"
    assert (spec.nodes["grade"].short.text, spec.nodes["grade"].table) == ("A", None)
    assert spec.sampler == SamplerSpec("nuts", 3, 2000, 1e-5)
    assert strip_locations(load_text(spec.text)) == strip_locations(spec)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"nodes": {"grde": "1"}}, "did you mean `grade`"),
        ({"nodes": {"on": "1 +"}}, "--set:1:4"),
        ({"nodes": {"on": "\udcff"}}, r"U\+DCFF"),
        ({"data": {"home": Path("x.csv")}}, "did you mean `homes`"),
        ({"sampler": {"max_time": float("nan")}}, "--max-time.*above 0"),
    ],
)
def test_invalid_override_is_rejected(load_text, overrides, message):
    with pytest.raises(InputError, match=message):
        load_text(FULL_SPEC, **overrides)


def test_fuzzed_spec_loads_or_raises_input_error(load_text):
    rng = random.Random(0)
    fragments = [
        *"[]{}(),:'\"\\#&*!|>?-~=.\n\t σ0\x85\u2028\ufeff",
        "[]",
        "{}",
        "''",
        ": ",
        "\n  ",
        "<<",
        "*located",
        "\\0",
    ]
    lines = FULL_SPEC.split("\n")
    outcomes = set()
    for _ in range(1000):
        mutated_lines = list(lines)
        for index in rng.sample(range(len(lines)), rng.randint(1, 2)):
            line, offset = lines[index], rng.randint(0, len(lines[index]))
            value = rng.choice([rng.choice(fragments), rng.choice(lines).partition(":")[2]])
            mutated_line = line[:offset] + rng.choice(fragments) + line[offset + rng.randint(0, 2) :]
            mutated_lines[index] = rng.choice(
                ["", line[2:], mutated_line, mutated_line, f"{line.partition(':')[0]}: {value}"]
            )
        try:
            spec = load_text(
                "\n".join(mutated_lines), nodes={"y": "1"}, data_dir=Path("made"), sampler={"seed": 1}
            )
        except InputError as error:
            assert "error: " in str(error)
            outcomes.add("refused")
        else:
            assert strip_locations(load_text(spec.text)) == strip_locations(spec)
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}
