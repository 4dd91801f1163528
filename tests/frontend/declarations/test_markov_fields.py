"""Test grounded factor tables and normalisers against brute-force enumeration."""

import itertools

import numpy as np
import pytest
from scipy.special import expit, logsumexp

from pgmcli.api.query import QueryRequest, load_spec_network, run_query
from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.labels import IntegerLabels, find_labels
from pgmcli.model.network import build_network, build_subnetwork_if_large
from pgmcli.spec.records import Overrides
from pgmcli.target.evaluator import unpack_values

SPEC_PREFIX = "data: {t: t.csv}\nplates: {r: 2, c: 3}\n"
TABLE = "i,j,w,y,seen\n1,2,0.5,0.3,up\n3,3,-1,1.2,\n2,3,2,-0.4,down\n"
MODELS = {
    "lattice": """
nodes: {s: {plate: [r, c], states: [-1, 1]}}
factors: {f: {plate: [r, c], log: "0.4 * s * (roll(s, r) + shift(s, c, fill=0)) + 0.1 * index(c) * s"}}""",
    "links": """
nodes:
  s: {plate: c, states: [a, b, c]}
  y: {dist: "normal(w * (s[i] == s[j]), 1)", observed: y}
factors: {f: {log: "where(s[1] == 'a' and s[2] == 'b', -inf, 0.3 * sum(s == 'c', c)^2)"}}""",
    "partly observed": """
nodes:
  k: discrete_uniform(1, 3)
  s: {plate: t, states: [up, down], observed: seen}
factors:
  f: {plate: t, log: "0.3 * k * (s == roll(s, t))"}
  g: {over: [s], table: {up: 2, down: k}}""",
    "a sum inside its own plate": """
nodes: {s: {plate: c, states: [0, 1]}}
factors: {f: {plate: c, log: "0.5 * (s - mean(s, c)) + 0.1 * cumsum(s)^2"}}""",
    "a cut that hides infinity": """
nodes: {a: {states: [0, 1]}, b: {states: [0, 1]}}
factors: {f: {log: "where(a > b, -log(a), -inf)"}}""",
    "a latent index": """
nodes:
  s: {plate: c, dist: bernoulli(0.3)}
  k: categorical([0.2, 0.3, 0.5], over=c)
  y: {dist: "normal(s[k] + max(s), 1)", observed: y}""",
}


def compute_log_joint(model, values):
    terms = [reduce_sum(node.build_log_term(), node.term_axes) for node in model.random_nodes]
    return evaluate(
        [add_all([*terms, *(reduce_sum(term.log_weight, term.axes) for term in model.extra_terms)])], values
    )[0]


@pytest.mark.parametrize("name", MODELS)
def test_factor_table_product_equals_joint(build_model, name):
    model = build_model(SPEC_PREFIX + MODELS[name], t=TABLE)
    network = build_network(model).network
    assignments = np.array(list(itertools.product(*map(range, network.cardinalities))))
    actual = np.zeros(len(assignments))
    for block in network.blocks:
        for index, scope in enumerate(block.scopes):
            actual += block.log_tables[index % len(block.log_tables)][tuple(assignments[:, scope].T)]
    variables = [node.variable for node in model.latent_nodes]
    values = {
        v: x + model.scope.state_ranges[v][0]
        for v, x in unpack_values(assignments.astype(float), variables).items()
    }
    expected, finite_mask = compute_log_joint(model, values), np.isfinite(actual)
    np.testing.assert_allclose(actual[finite_mask], expected[finite_mask], atol=1e-12)
    assert np.isneginf(expected[~finite_mask]).all()


def test_lattice_grounds_to_pairwise_factors(build_model):
    blocks = build_network(build_model(SPEC_PREFIX + MODELS["lattice"], t=TABLE)).network.blocks
    assert max(block.scopes.shape[1] for block in blocks) == 2


@pytest.mark.parametrize(
    "log_potential",
    ["J * s * roll(s, c) + s", "J * s * (roll(s, c) + shift(s, r, fill=1))"],
    ids=["rows apart", "tied"],
)
def test_field_with_latent_parent_is_normalised(build_model, log_potential):
    spec = f"""{SPEC_PREFIX}
nodes:
  J: flat()
  K: normal(0, 1)
  s: {{plate: [r, c], states: [-1, 1]}}
  y: {{dist: "normal(J + sum(s, r, c), 1)", observed: 0}}
factors: {{f: {{plate: [r, c], log: "{log_potential.replace("J", "K")}"}}}}"""
    model = build_model(spec, t=TABLE)
    assignments = np.array(list(itertools.product([0.0, 1.0], repeat=6)))
    values = unpack_values(assignments, [model.nodes["s"].variable]) | {
        model.nodes["K"].variable: np.array([0.7])
    }
    (log_probabilities,) = evaluate(
        [add_all(reduce_sum(term.log_weight, term.axes) for term in model.extra_terms)], values
    )
    assert logsumexp(log_probabilities) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("J: uniform(0, 1), s: {plate: [r, c], states: [-1, 1]}", "no member or descendant"),
        ("J: 'normal(sum(s, r, c), 1)', s: {plate: [r, c], states: [-1, 1]}", "descendants: `J`"),
    ],
)
def test_ill_defined_field_is_rejected(build_model, nodes, message):
    nodes = nodes.replace("uniform(0, 1)", "'uniform(0, 1)'")
    with pytest.raises(InputError, match=message):
        build_model(
            f"{SPEC_PREFIX}nodes: {{{nodes}}}\nfactors: {{f: {{plate: [r, c], log: 'J * s * roll(s, r)'}}}}",
            t=TABLE,
        )


def test_intractable_normaliser_is_rejected_unless_disabled(build_model):
    spec = """
    plates: {r: 30, c: 30}
    nodes: {J: "uniform(0, 1)", s: {plate: [r, c], states: [-1, 1], observed: 1}}
    factors: {f: {plate: [r, c], log: "J * s * (roll(s, r) + roll(s, c))"%s}}
    """
    with pytest.raises(InputError, match="exceeds the limit of 1,000 coupled elements"):
        build_model(spec % "")
    assert len(build_model(spec % ", normalise: false").extra_terms) == 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nodes: {a: bernoulli(0.5), b: {states: [u, v], table: [0.5, 0.5 - 0.1 * a]}}", "must sum to 1"),
        ("nodes: {s: {states: [0, 1, 2]}}\nfactors: {f: {log: s * log(s)}}", "`s` is NaN"),
    ],
)
def test_unnormalised_or_nan_table_is_rejected(build_model, spec, message):
    with pytest.raises(InputError, match=message):
        build_network(build_model(spec))


def test_subnetwork_blocks_are_prefixes_of_full_blocks(build_model, monkeypatch):
    model = build_model("plates: {r: 9, c: 3}\n" + MODELS["lattice"])
    assert build_subnetwork_if_large(model) is None
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.LARGE_VARIABLE_COUNT", 10)
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.MAX_SUBTABLE_ELEMENTS", 12)
    full_blocks = [block for block in build_network(model).network.blocks if block.scopes.size]
    variable_indices = np.unique(
        np.concatenate([full_block.scopes[:12].ravel() for full_block in full_blocks])
    )
    for sub_block, full_block in zip(build_subnetwork_if_large(model).blocks, full_blocks, strict=True):
        np.testing.assert_array_equal(variable_indices[sub_block.scopes], full_block.scopes[:12])
        np.testing.assert_array_equal(sub_block.log_tables, full_block.log_tables[:12])


@pytest.mark.parametrize("size_threshold", [10, 10**6])
def test_observed_elements_disconnect_lattice(write_spec, tmp_path, monkeypatch, size_threshold):
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.LARGE_VARIABLE_COUNT", size_threshold)
    image = np.ones((40, 40))
    image[0, 0] = np.nan
    np.save(tmp_path / "image.npy", image)
    spec = """
data: {image: {file: image.npy, plate: [r, c]}}
nodes: {s: {plate: [r, c], states: [0, 1], observed: image}}
factors: {f: {plate: [r, c], log: "0.4 * (s == roll(s, r)) + 0.4 * (s == roll(s, c))"}}"""
    request = QueryRequest(["s[1,1]"])
    result = run_query(load_spec_network(write_spec(spec), Overrides(), request, ""), request, "")
    assert result.posterior.marginals["s[1,1]"]["1"] == pytest.approx(expit(1.6))


def test_edge_list_subnetwork_is_connected(build_model, monkeypatch):
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.LARGE_VARIABLE_COUNT", 1)
    monkeypatch.setattr("pgmcli.model.grounding.subnetwork.MAX_SUBTABLE_ELEMENTS", 3)
    spec = "data: {t: t.csv}\nplates: {v: 9}\nnodes: {s: {plate: v, states: [0, 1]}}\n"
    spec += "factors: {f: {plate: t, log: 's[a] * s[b]'}}"
    subnetwork = build_subnetwork_if_large(build_model(spec, t="a,b\n1,2\n8,9\n2,3\n4,7\n1,3\n"))
    assert max(subnetwork.blocks, key=lambda block: block.scopes.size).scopes.tolist() == [
        [0, 1],
        [1, 2],
        [0, 2],
    ]


@pytest.mark.parametrize("index", ["j", "j + 0"])
def test_large_label_lookup_matches_small_label_lookup(build_model, monkeypatch, index):
    spec = SPEC_PREFIX + f"nodes: {{u: 10 * index(c), v: 'u[{index}]'}}"
    expected = evaluate_fixed(build_model(spec, t=TABLE).nodes["v"].expr)
    monkeypatch.setattr("pgmcli.frontend.lowering.indexing.LARGE_LABEL_COUNT", 1)
    np.testing.assert_array_equal(evaluate_fixed(build_model(spec, t=TABLE).nodes["v"].expr), expected)
    for invalid_label in ("4", "1.5"):
        with pytest.raises(InputError, match=f"`{invalid_label}`"):
            build_model(spec, t=TABLE.replace("1,2,", f"1,{invalid_label},"))


def test_range_label_lookup_matches_list_lookup():
    requested_labels = ["1", "3", "4", "0", "2.0", "002", "1e0", "2.5", "1e999", "-1", "a", ""]
    assert find_labels(requested_labels, IntegerLabels(range(1, 4))) == find_labels(
        requested_labels, ["1", "2", "3"], by_value=True
    )
