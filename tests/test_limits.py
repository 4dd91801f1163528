"""Tests each size limit through the CLI, under a memory limit."""

# ruff: noqa: E501  (one case per line)
import resource
import subprocess
import sys

import pytest

from pgmcli.api.query import QueryRequest, load_spec_network, run_query
from pgmcli.errors import InputError
from pgmcli.spec.records import Overrides

GIGABYTE = 2**30
SIZE_LIMIT, ROW_LIMIT, DEPTH_LIMIT = "200,000,000 elements", "20,000 rows", "200 levels of brackets"
LARGE_TABLE = "x,y\n" + "".join(f"{row},{row % 7}\n" for row in range(20_001))


def make_spec(expression, header=""):
    return f"{header}\nnodes:\n  a: normal(0, 1)\n  b: {expression}\n"


def make_plate_spec(node):
    vector_nodes = "  u: {plate: p, dist: 'normal(0, 1)'}\n  v: {plate: q, dist: 'normal(0, 1)'}\n"
    return make_spec(node, "plates: {p: 100000, q: 100000}") + vector_nodes


def make_table_spec(node, plates="{}"):
    return make_spec(node, f"data: {{t: t.csv}}\nplates: {plates}")


def make_late_error_spec(node):
    return make_spec(node, "plates: {p: 2e8, q: 5}") + "  c: b * index(q)"


def make_alias_bomb():
    levels = "".join(f"  l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]\n" for n in range(1, 12))
    return f"nodes:\n  l0: &l0 [1, 2]\n{levels}"


def make_lattice(side_length):
    return (
        f"plates: {{r: {side_length}, c: {side_length}}}\nnodes: {{s: {{plate: [r, c], states: [-1, 1]}}}}\n"
        "factors: {f: {plate: [r, c], log: '0.3 * s * (roll(s, r) + roll(s, c))'}}"
    )


def make_directed_lattice(side_length):
    child_node = "t: {plate: [r, c], dist: 'bernoulli(0.1 + (s + roll(s, r) + roll(s, c)) / 4)'}"
    return f"plates: {{r: {side_length}, c: {side_length}}}\nnodes:\n  s: {{plate: [r, c], dist: bernoulli(0.5)}}\n  {child_node}"


REJECTED_CASES = {
    "bytes": ("run", make_spec("1") + "#" * 10_000_001, "10 MB"),
    "levels of YAML": ("run", make_spec("[" * 100_000 + "]" * 100_000), "50 levels"),
    "values": ("run", make_spec("[" + "1," * 1_000_001 + "]"), "1,000,000 values"),
    "aliases": ("run", make_alias_bomb(), "1,000,000 values"),
    "tokens": ("run", make_spec("a+" * 2_000_000 + "a"), "1,000,000 values"),
    "brackets": ("run", make_spec("(" * 201 + "a" + ")" * 201), DEPTH_LIMIT),
    "calls": ("run", make_spec("exp(" * 50_000 + "a" + ")" * 50_000), DEPTH_LIMIT),
    "minus signs": ("run", make_spec("-" * 50_000 + "a"), "200 levels"),
    "negative powers": ("run", make_spec("a**-" * 50_000 + "a"), "200 levels"),
    "look-ups": ("run", make_spec("a" + "[1]" * 50_000), "200 consecutive subscripts"),
    "plate": ("run", make_spec("{plate: p, dist: 'normal(0, 1)'}", "plates: {p: 1e12}"), SIZE_LIMIT),
    "plates of a node": ("run", make_plate_spec("{plate: [p, q], dist: 'normal(0, 1)'}"), SIZE_LIMIT),
    "long plates": ("run", make_spec("sum(index(p) * index(q), p, q)", "plates: {p: 2e8, q: 2e8}"), SIZE_LIMIT),
    "product": ("run", make_plate_spec("sum(u * v, p, q)"), SIZE_LIMIT),
    "product of data": ("run", make_plate_spec("sum(index(p) * index(q), p, q)"), SIZE_LIMIT),
    "comparison of labels": ("run", make_spec("labels(p) == labels(q)", "plates: {p: 2e8, q: 2e8}"), SIZE_LIMIT),
    "where": ("run", make_plate_spec("sum(where(index(p) > 1, index(q), 0), p, q)"), SIZE_LIMIT),
    "look-up": ("run", make_plate_spec("sum(u[minimum(index(p), index(q))], p, q)"), SIZE_LIMIT),
    "stack": ("run", make_table_spec("sum(stack([x * index(p), x], k), t, p, k)", "{p: 9000, k: 2}"), SIZE_LIMIT),
    "over": ("run", make_plate_spec("{plate: p, dist: 'categorical(logit=u + 0, over=q)'}"), SIZE_LIMIT),
    "integral": ("run", make_spec("sum(integrate(exp(a * u), u, 0, index(p)))", "plates: {p: 1e8}"), SIZE_LIMIT),
    "nested integrals": ("run", make_spec("integrate(" * 9 + "sin(a*c*d*e*f*g*h*i*j*k)" + "".join(f", {u}, 0, 1)" for u in "cdefghijk")), SIZE_LIMIT),
    "guarded look-up": ("run", make_plate_spec("sum(where(index(p) > 1, v[index(q)], 0), p, q)"), SIZE_LIMIT),
    "tail sum": ("run", make_table_spec("{dist: 'betabinomial(1e6 + x, exp(a), 1)', observed: y, upper: 1e5}"), SIZE_LIMIT),
    "many plates": ("run", make_spec(" + ".join(f"index(p{n})" for n in range(80)), f"plates: {({f'p{n}': 1 for n in range(80)})}"), "24 plates"),
    "factor": ("run", make_plate_spec("1") + "factors: {f: {plate: [p, q], log: u * v}}", SIZE_LIMIT),
    "simulate": ("simulate --size t=1000000000", make_table_spec("{dist: 'normal(a, 1)', observed: y}"), SIZE_LIMIT),
    "simulate, product": (
        "simulate --size t=500000",
        make_table_spec("{dist: 'normal(sum(a * x * index(p), p), 1)', observed: y}", "{p: 1000}"),
        SIZE_LIMIT,
    ),
    "simulate, process": (
        "simulate --size t=30000 --data t=short.csv",
        make_table_spec("{dist: 'mvnormal(0, matern12(x, 1), over=t)', observed: y}"),
        ROW_LIMIT,
    ),
    "process": ("run", make_table_spec("{dist: 'mvnormal(0, rbf(x, exp(a)), over=t)', observed: y}"), ROW_LIMIT),
    "fixed process": ("run", make_table_spec("{dist: 'mvnormal(a, rbf(x, 1), over=t)', observed: y}"), ROW_LIMIT),
    "diagonal": ("run", make_table_spec("{dist: 'mvnormal(a, diag(1, t), over=t)', observed: y}"), ROW_LIMIT),
    "correlations": ("run", make_table_spec("{plate: [t, t], dist: 'lkj(2, over=t)'}"), ROW_LIMIT),
    "query": ("query", make_lattice(40), "2^28"),
    "query, large": ("query", make_lattice(1000), "2^28"),
    "query, huge": ("query s[1,1] --given s[2,2]=1", make_lattice(10_000), "2^28"),
    "query, huge and frustrated": ("query --map", make_lattice(10_000).replace("+ roll", "- roll"), "2^28"),
    "query, huge and directed": ("query", make_directed_lattice(9000), "2^28"),
    "query, huge with many states": ("query --map --given s[1,1]=0", make_lattice(3000).replace("[-1, 1]", "[-1, 0, 1]"), "2^28"),
    "query, huge on one plate": ("query s[1]", "plates: {v: 4e7}\nnodes: {s: {plate: v, states: [-1, 1]}}\nfactors: {f: {plate: v, log: 's * (roll(s, v) + roll(s, v, by=2000))'}}", "2^28"),
    "exact, huge": ("run --method exact", make_lattice(10_000), "--method gibbs"),
    "after a large check": ("run", make_late_error_spec("{plate: p, dist: 'normal(index(p), 1)'}"), SIZE_LIMIT),
    "after a large observation": ("run", make_late_error_spec("{plate: p, dist: 'normal(a, 1)', observed: index(p)}"), SIZE_LIMIT),
    "after a large support": ("run", make_late_error_spec("{plate: p, dist: 'binomial(index(p), 0.5)'}"), SIZE_LIMIT),
    "after a long series": ("run", make_late_error_spec("{plate: p, dist: 'normal(shift(b, fill=0), 1)'}"), SIZE_LIMIT),
    "after a large look-up": ("run", make_late_error_spec("index(p)[index(p)]"), SIZE_LIMIT),
    "after a large matrix of data": ("run", make_spec("{dist: 'mvnormal(a, rbf(x, 1), over=t)', observed: y}", "data: {t: {file: t.csv, where: x > 0}}\nplates: {p: 64, q: 64, r: 64}") + "  c: b * index(p) * index(q) * index(r)", SIZE_LIMIT),
    "exact": ("run --method exact", make_lattice(40), "--method gibbs"),
    "one wide term": ("query", "plates: {p: 99}\nnodes: {z: {plate: p, dist: bernoulli(0.5)}, c: {dist: 'poisson(1 + sum(z))', observed: 1}}", "2^99 entries, and the limit is 2^28"),
    "states": ("query", "nodes: {a: 'discrete_uniform(1, 99999)', b: 'binomial(99999, a / 100000)', c: {dist: 'normal(a + b, 1)', observed: 1}}", "2^28"),
}  # fmt: skip
ACCEPTED_EXPRESSIONS = {
    "a long sum": " + ".join(f"sin(a + {n}) / 5000" for n in range(5000)),
    "a tower of powers": "0.9 ** " * 300 + "a",
    "deep brackets": "1 + 0.5 * -sin(" * 199 + "a" + ")" * 199,
}


@pytest.fixture
def run_with_memory_limit(write_spec):
    def run_with_memory_limit(command, spec):
        subcommand, *options = command.split()
        path = write_spec(spec, t=LARGE_TABLE, short="x,y\n1,2\n2,3\n")
        return subprocess.run(
            [
                sys.executable,
                "-c",
                "from pgmcli.cli import main; main()",
                subcommand,
                path,
                "--jobs=1",
                *options,
            ],
            capture_output=True,
            text=True,
            timeout=300,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (GIGABYTE, GIGABYTE)),
        )

    return run_with_memory_limit


@pytest.mark.parametrize("case_name", REJECTED_CASES)
def test_oversized_spec_is_rejected_within_memory_limit(run_with_memory_limit, tmp_path, case_name):
    command, spec, expected_message = REJECTED_CASES[case_name]
    result = run_with_memory_limit(command, spec)
    assert result.returncode == 2, result.stderr[:1000]
    assert expected_message in result.stderr, result.stderr[:1000]
    assert len(result.stderr) < 2000
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


@pytest.mark.parametrize("case_name", ACCEPTED_EXPRESSIONS)
def test_large_expression_runs_within_memory_limit(run_with_memory_limit, case_name):
    spec = make_spec(f"{{dist: 'normal({ACCEPTED_EXPRESSIONS[case_name]}, 1)', observed: 0}}")
    result = run_with_memory_limit("run --no-plots --ess 200", spec)
    assert result.returncode == 0, result.stderr[:1000]


@pytest.mark.parametrize(
    ("query_request", "spec"),
    [
        (QueryRequest(find_mode=True), make_lattice(40)),
        (QueryRequest(["s[1,1]"]), make_directed_lattice(40)),
        (QueryRequest(), make_lattice(40).replace("r: 40", "r: 3")),
    ],
    ids=["a cut", "barren cells", "a narrow strip"],
)
def test_subnetwork_check_accepts_tractable_query(write_spec, monkeypatch, query_request, spec):
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.LARGE_VARIABLE_COUNT", 10)
    result = run_query(load_spec_network(write_spec(spec), Overrides(), query_request, ""), query_request, "")
    assert result.mode or result.posterior.marginals


def test_zero_probability_subnetwork_is_reported_as_impossible(write_spec, monkeypatch):
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.LARGE_VARIABLE_COUNT", 10)
    spec = write_spec(
        make_lattice(9).replace(
            "0.3 * s * (roll(s, r) + roll(s, c))", "where(s * (roll(s, r) + roll(s, c)) > 2, 0, -inf)"
        )
    )
    with pytest.raises(InputError, match="the model is impossible"):
        run_query(
            load_spec_network(spec, Overrides(), QueryRequest(find_mode=True), ""),
            QueryRequest(find_mode=True),
            "",
        )


@pytest.mark.parametrize(
    "node",
    [
        "{dist: 'categorical(logit=a * index(p), over=p)', observed: 50}",
        "{plate: t, dist: 'categorical(logit=a + 0 * index(p), over=p)', observed: y + 100}",
        "{dist: 'normal(a * index(p)[500] + index(q)[x + 1], 1)', observed: y}",
    ],
)
def test_reduced_scope_check_accepts_valid_spec(build_model, node):
    model = build_model(make_table_spec(node, "{p: 1000, q: 30000}"), t=LARGE_TABLE)
    assert model.nodes["b"].is_observed
