import re

import numpy as np
import pytest
from scipy import stats

from pgmcli.errors import InputError
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.report.diagram.outline import build_diagram
from pgmcli.rewrite.reparameterise.unobserved import gather_unobserved
from pgmcli.rewrite.step import JointDraws

SPEC_PREFIX = "data: {t: t.csv}\nplates: {k: [lo, hi], next: {like: k}}\nnodes:\n"
X = np.array([0.5, -1.0, 2.0, 0.25, 1.5, -0.75, 3.0])
INTERLEAVED_GROUPS, CONTIGUOUS_GROUPS = "abaccab", "bbbaacc"
TABLE = "x,mixed,blocks,gappy\n" + "".join(
    f"{x},{m},{b},{'' if i == 2 else x}\n"
    for i, (x, m, b) in enumerate(zip(X, INTERLEAVED_GROUPS, CONTIGUOUS_GROUPS, strict=True))
)
GROUPINGS = {"": "a" * len(X), ", within=mixed": INTERLEAVED_GROUPS, ", within=blocks": CONTIGUOUS_GROUPS}


@pytest.fixture
def build_series(build_model):
    return lambda *nodes, spec_suffix="": build_model(
        SPEC_PREFIX + "".join(f"  {node}\n" for node in nodes) + spec_suffix, t=TABLE
    )


def evaluate_at(model, expr, **values):
    point = {model.nodes[name].variable: np.array([value], float) for name, value in values.items()}
    return evaluate([expr], point)[0][0]


def find_preceding_rows(groups, row):
    return [i for i in range(row) if groups[i] == groups[row]]


@pytest.mark.parametrize("within", GROUPINGS)
@pytest.mark.parametrize("lag", [-9, -2, 0, 1, 2, 9])
def test_shift_respects_group_boundaries(build_series, within, lag):
    groups, expected = GROUPINGS[within], np.full(len(X), 7.0)
    for group in set(groups):
        rows = [row for row, row_group in enumerate(groups) if row_group == group]
        for index, row in enumerate(rows):
            if 0 <= index - lag < len(rows):
                expected[row] = 2 * X[rows[index - lag]]
    model = build_series(f"a: shift(2 * x, t, by={lag}, fill=7{within})")
    assert evaluate_fixed(model.nodes["a"].expr) == pytest.approx(expected)


@pytest.mark.parametrize("lag", [-8, -1, 1, 3, 7])
def test_roll_matches_numpy(build_series, lag):
    assert evaluate_fixed(build_series(f"a: roll(x, by={lag})").nodes["a"].expr) == pytest.approx(
        np.roll(X, lag)
    )


def test_grouped_sum_mean_and_cumsum_match_numpy(build_series):
    model = build_series(*(f"{name}_: {name}(x, t, within=mixed)" for name in ("sum", "mean", "cumsum")))
    group_mask = np.equal.outer(list(INTERLEAVED_GROUPS), list(INTERLEAVED_GROUPS))
    for name, weights in {
        "sum": group_mask,
        "mean": group_mask / group_mask.sum(1)[:, None],
        "cumsum": np.tril(group_mask),
    }.items():
        assert evaluate_fixed(model.nodes[f"{name}_"].expr) == pytest.approx(weights @ X)


@pytest.mark.parametrize("within", GROUPINGS)
def test_mutual_recursion_matches_reference_loop(build_series, within):
    model = build_series(
        "r: normal(0, 1)",
        f"a: r * b + shift(a, t, by=2, fill=1{within})",
        f"b: x + shift(sin(a) * x, t, fill=r{within})",
    )

    def compute_reference(r):
        a = np.zeros(len(X))
        for row in range(len(X)):
            preceding_rows = find_preceding_rows(GROUPINGS[within], row)
            b = X[row] + (np.sin(a[preceding_rows[-1]]) * X[preceding_rows[-1]] if preceding_rows else r)
            a[row] = r * b + (a[preceding_rows[-2]] if len(preceding_rows) > 1 else 1)
        return a

    a = model.nodes["a"].expr
    assert evaluate_at(model, a, r=0.7) == pytest.approx(compute_reference(0.7))
    (derivative,) = build_gradient(a, [model.nodes["r"].variable])
    assert evaluate_at(model, derivative, r=0.7) == pytest.approx(
        (compute_reference(0.700001) - compute_reference(0.699999)).sum() / 2e-6
    )


def test_recursion_inherits_operand_plates(build_series):
    model = build_series("w: {plate: k, value: [0.5, 2]}", "a: x + w * shift(a, t, fill=0)")
    expected = [
        [sum(w ** (row - s) * X[s] for s in range(row + 1)) for w in (0.5, 2)] for row in range(len(X))
    ]
    assert evaluate_fixed(model.nodes["a"].expr) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("within", GROUPINGS)
@pytest.mark.parametrize(
    ("initial_dist", "log_density"),
    [
        ("normal(1, 3)", stats.norm(1, 3).logpdf),
        ("cauchy(0, 1)", stats.cauchy.logpdf),
        ("flat()", lambda x: 0),
    ],
)
def test_first_distribution_applies_per_group(build_series, within, initial_dist, log_density):
    model = build_series(f"a: {{plate: t, first: '{initial_dist}', dist: 'normal(shift(a, t{within}), 2)'}}")
    preceding_rows = [find_preceding_rows(GROUPINGS[within], row) for row in range(len(X))]
    expected = [
        stats.norm.logpdf(x, X[rows[-1]], 2) if rows else log_density(x)
        for x, rows in zip(X, preceding_rows, strict=True)
    ]
    assert evaluate_at(model, model.nodes["a"].build_log_term(), a=X) == pytest.approx(expected)


def test_markov_chain_indexes_transitions_by_previous_state(build_series):
    model = build_series(
        "move: {plate: [k, next], value: [[0.9, 0.1], [0.3, 0.7]]}",
        "z: {plate: t, first: 'categorical(logit=0, over=k)',"
        " dist: 'categorical(move[shift(z), :], over=next)'}",
    )
    actual = evaluate_at(model, model.nodes["z"].build_log_term(), z=[0, 0, 1, 1, 0, 1, 1])
    assert np.exp(actual) == pytest.approx([0.5, 0.9, 0.1, 0.7, 0.3, 0.1, 0.7])


def test_elements_excluded_by_when_skip_validation_and_density(build_series):
    model = build_series("a: {dist: 'exponential(x)', observed: x, when: x > 0}")
    assert evaluate_fixed(model.nodes["a"].build_log_term()) == pytest.approx(
        np.where(X > 0, np.log(abs(X)) - X**2, 0)
    )


def test_missing_observation_propagates_through_recursion(build_series):
    model = build_series(
        "v: 1 + 0.5 * shift(v + y^2, t, fill=0)", "y: {dist: 'normal(0, sqrt(v))', observed: gappy}"
    )
    variance = [1.0]
    for x in X[:-1]:
        variance.append(1 + 0.5 * (variance[-1] + x**2))
    node = model.nodes["y"]
    assert not model.is_leaf(node)
    actual = evaluate_at(model, node.build_log_term(), y=np.full(len(X), X[2]))
    assert actual == pytest.approx(stats.norm.logpdf(X, 0, np.sqrt(variance)))


def test_mutually_recursive_nodes_are_sampled_jointly(build_series):
    model = build_series(
        "b: {plate: t, dist: 'normal(a, 1)'}",
        "a: {plate: t, first: 'normal(0, 1)', dist: 'normal(shift(b), 1)'}",
        "c: {plate: t, first: 'laplace(0, sqrt(0.5))', dist: 'normal(shift(c), 1)'}",
    )
    draws = JointDraws({}, 20_000, np.random.default_rng(0))
    for node in model.latent_nodes:
        draws.values[node.variable] = gather_unobserved(node).draw_values(draws)
    steps = np.arange(1, len(X) + 1)
    for name, variance in {"a": 2 * steps - 1, "b": 2 * steps, "c": steps}.items():
        squares = draws.values[model.nodes[name].variable] ** 2
        assert np.all(abs(squares.mean(0) - variance) < 4 * squares.std(0) / np.sqrt(draws.draw_count))


def test_log_factor_is_summed_over_plates(build_series):
    model = build_series(
        "m: normal(0, 1)", spec_suffix="factors: {pull: {plate: t, log: -(x - m)^2 + x * m}}"
    )
    (term,) = model.extra_terms
    assert evaluate_at(model, reduce_sum(term.log_weight, term.axes), m=2) == pytest.approx(
        np.sum(2 * X - (X - 2) ** 2)
    )
    assert not model.is_leaf(model.nodes["m"])


def test_diagram_includes_cycles_factors_and_selections(build_series):
    model = build_series(
        "a: {plate: k, dist: 'normal(shift(a, fill=0), 1)'}",
        "y: {dist: 'normal(sum(a), 1)', observed: x}",
        "kept: {selects: y > -2}",
        spec_suffix="factors: {pull: {plate: k, log: -a^2}}",
    )
    diagram = build_diagram(model)
    assert [node.kind for node in diagram.nodes] == ["latent", "observed", "observed", "factor"]
    assert set(diagram.directed_edges) == {("a", "a"), ("a", "y"), ("y", "kept")}
    assert diagram.undirected_edges == (("a", "pull"),)


format_random_walk = "a: {{plate: t, first: 'normal(0, 1)', dist: 'normal({}, 1)'}}".format
EXPECTED_ERRORS = {
    "a: shift(x, t)": "requires `fill`, unless",
    "a: shift(x, t, fill=x)": "`fill` cannot be indexed by `t`",
    "a: shift(x, k, fill=0)": "not by `k`",
    "a: shift(x, by=0.5, fill=0)": "`by` must be a fixed scalar integer",
    "a: sum(x, within=gappy)": "t.csv:4.*`gappy` is empty",
    "a: max(x, within=mixed)": "takes a value followed by plate names",
    "a: 1 + shift(a, t, by=-1, fill=0)": "later elements of `a`",
    "a: a + shift(a, t, fill=0)": "cycle: a -> a",
    "a: 1 + roll(a, t)": "cycle: a -> a",
    "a: shift(a, t, fill=0) + shift(a, k, fill=0)": "along one plate",
    "a: gappy + shift(a, t, fill=0)\n  b: {dist: 'normal(a, 1)', observed: x}": "t.csv:4.*`gappy` is empty",
    format_random_walk("sum(shift(a, t, fill=0))"): "later elements of `a`",
    format_random_walk("shift(a, t, by=2)"): "`first` does not cover",
    format_random_walk("0"): "does not depend on itself",
    "a: {plate: t, first: 'poisson(1)', dist: 'normal(shift(a), 1)'}": "same value type",
    "a: {dist: 'normal(0, 1)', observed: x, when: x}": "true or false",
    "a: {dist: 'normal(shift(a, fill=0), 1)', observed: gappy, when: index(t) > 3}": "`gappy` is empty",
    "m: normal(0, 1)\nfactors: {f: {log: m * x}}": "summed over no plate",
    "m: normal(0, 1)\nfactors: {f: {plate: t, log: m * x - m}}": "is not indexed by `t`",
    "m: normal(0, 1)\n  a: flat()\nfactors: {f: {log: -m * a^2}}": "field of `a` depends on `m`",
}


@pytest.mark.parametrize("nodes", EXPECTED_ERRORS)
def test_invalid_series_model_is_rejected(build_series, nodes):
    with pytest.raises(InputError) as exc_info:
        build_series(nodes)
    assert re.search(EXPECTED_ERRORS[nodes], str(exc_info.value), re.DOTALL), exc_info.value
