import itertools

import numpy as np
import pytest

from pgmcli.errors import InputError
from pgmcli.model.graph.separation import ChainGraph, find_active_path, find_reachable_nodes
from pgmcli.model.graph.structure import iter_local_independences

NODE_NAMES = "abcdef"


def generate_chain_graph(rng, layers):
    layer_by_node = dict(zip(NODE_NAMES, sorted(layers), strict=True))
    edges = [edge for edge in itertools.combinations(NODE_NAMES, 2) if rng.random() < 0.4]
    parents = {
        name: [a for a, b in edges if b == name and layer_by_node[a] < layer_by_node[b]]
        for name in NODE_NAMES
    }
    return ChainGraph(parents, [(a, b) for a, b in edges if layer_by_node[a] == layer_by_node[b]])


def generate_joint(graph, rng):
    def generate_factor(scope):
        return rng.uniform(0.05, 1, [2 if name in scope else 1 for name in NODE_NAMES]) ** 2

    joint = np.ones([2] * len(NODE_NAMES))
    for component in graph.components:
        product = 1.0
        for scope in [[name, *graph.parents[name]] for name in component]:
            product = product * generate_factor(scope)
        for edge in (edge for edge in graph.undirected_edges if edge[0] in component):
            product = product * generate_factor(edge)
        joint = joint * product / product.sum(tuple(map(NODE_NAMES.index, component)), keepdims=True)
    return joint


def is_numerically_independent(joint, node, other_nodes, conditions):
    def marginalise(*names):
        return joint.sum(
            tuple(index for index, name in enumerate(NODE_NAMES) if name not in (*names, *conditions)),
            keepdims=True,
        )

    return np.allclose(
        marginalise(node, *other_nodes) * marginalise(),
        marginalise(node) * marginalise(*other_nodes),
        rtol=1e-12,
        atol=0,
    )


def is_separated_in_moral_graph(graph, a, b, conditions):
    anterior_set = find_reachable_nodes(
        [a, b, *conditions], lambda name: [*graph.parents[name], *graph.neighbours[name]]
    )
    cliques = [
        {name, parent} for name in anterior_set for parent in (*graph.parents[name], *graph.neighbours[name])
    ]
    cliques += [
        {parent for name in component for parent in graph.parents[name]}
        for component in graph.components
        if component[0] in anterior_set
    ]
    return b not in find_reachable_nodes(
        [a], lambda node: set().union(*(clique for clique in cliques if node in clique)) - set(conditions)
    )


@pytest.mark.parametrize("kind", ["directed", "undirected", "chain"])
def test_separation_matches_independence_under_random_factors(kind):
    rng = np.random.default_rng(0)
    for _ in range(25):
        layers = {"directed": range(6), "undirected": [0] * 6, "chain": rng.integers(3, size=6)}[kind]
        graph = generate_chain_graph(rng, layers)
        joints = [generate_joint(graph, rng) for _ in range(2)]
        edges = {(parent, "->", name) for name in NODE_NAMES for parent in graph.parents[name]}
        edges |= {(b, "<-", a) for a, _, b in edges} | {
            (a, "--", b) for a in NODE_NAMES for b in graph.neighbours[a]
        }
        for a, b in itertools.permutations(NODE_NAMES, 2):
            conditions = [name for name in NODE_NAMES if name not in (a, b) and rng.random() < 0.4]
            path = find_active_path(graph, a, b, conditions)
            assert (path is None) == all(
                is_numerically_independent(joint, a, [b], conditions) for joint in joints
            )
            assert (path is None) == is_separated_in_moral_graph(graph, a, b, conditions)
            if path:
                assert (path[0], path[-1]) == (a, b)
                assert {tuple(path[index : index + 3]) for index in range(0, len(path) - 1, 2)} <= edges
        for name, other_nodes, conditions in iter_local_independences(graph):
            assert is_numerically_independent(joints[0], name, other_nodes, conditions)


@pytest.fixture
def is_independent(write_spec, pgm):
    def query_independence(spec, a, b, *conditions):
        options = [token for name in conditions for token in ("--given", name)]
        return pgm("independent", write_spec(spec), a, b, *options, "--json")["independent"]

    return query_independence


DETERMINISTIC_SPEC = """
nodes:
  scale: 2
  a: normal(0, scale)
  b: normal(0, scale)
  twice: 2 * a
  total: a + b
  x: normal(twice, 1)
  y: normal(twice, 1)
"""


def test_independence_accounts_for_constant_and_deterministic_nodes(is_independent):
    assert is_independent(DETERMINISTIC_SPEC, "a", "b")
    assert is_independent(DETERMINISTIC_SPEC, "scale", "a")
    assert not is_independent(DETERMINISTIC_SPEC, "a", "b", "total")
    assert not is_independent(DETERMINISTIC_SPEC, "x", "y")
    assert is_independent(DETERMINISTIC_SPEC, "x", "y", "twice")
    assert is_independent(DETERMINISTIC_SPEC, "x", "y", "a")


@pytest.mark.parametrize(
    "extra_yaml",
    [
        "  c: {dist: flat(), lower: a, upper: b}",
        "factors: {near: {log: -(a - b) ** 2}}",
        "  s: {states: [0, 1], observed: 1}\nfactors: {f: {log: a * b * s, normalise: false}}",
    ],
)
def test_unnormalised_term_makes_parents_dependent(is_independent, extra_yaml):
    assert not is_independent(f"nodes:\n  a: normal(0, 1)\n  b: normal(5, 1)\n{extra_yaml}", "a", "b")


def test_selection_node_is_implicitly_conditioned_on(is_independent):
    spec = """
    plates: {star: 3}
    nodes:
      a: {plate: star, dist: 'normal(0, 1)'}
      b: {plate: star, dist: 'normal(0, 1)'}
      seen: {selects: sigmoid(a + b)}
    """
    assert not is_independent(spec, "a", "b")


MARKOV_FIELD_SPEC = """
nodes:
  a: bernoulli(0.3)
  b: bernoulli(0.6)
  c: {states: [-1, 1]}
  d: {states: [-1, 1]}
  bond: c * d
  e: {dist: 'normal(d, 1)', observed: 0.3}
factors:
  left: {log: a * c}
  right: {log: b * d}
  middle: {log: bond}
"""


def test_markov_field_is_single_factor_conditional_on_parents(write_spec, pgm):
    spec_path = write_spec(MARKOV_FIELD_SPEC)
    assert "a -> c -- d <- b" in pgm("independent", spec_path, "a", "b", "--given", "e")
    assert "are independent" in pgm("independent", spec_path, "a", "b")
    output = pgm("explain", spec_path)
    assert "p(c, d | a, b)" in output and "c ⊥ b | a, d" in output and "normaliser" not in output
    pgm("graph", spec_path, "-o", "field.mmd")
    diagram = spec_path.with_name("field.mmd").read_text()
    assert "n0 --> n6" in diagram and "n2 --- n6" in diagram


def test_partially_directed_cycle_is_rejected(build_model):
    with pytest.raises(InputError, match="`c -> a` is part of a partially directed cycle"):
        build_model("nodes: {a: {}, b: {}, c: {}}\nedges: [a -- b, b -> c -> a]")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [("a a", "twice"), ("a b --given a", "both"), ("a totl", "`total`"), ("a b --given x=1", "write `x`")],
)
def test_invalid_independence_query_is_rejected(write_spec, pgm, arguments, expected_message):
    assert expected_message in pgm(
        "independent", write_spec(DETERMINISTIC_SPEC), *arguments.split(), status=2
    )


def test_independent_and_graph_commands_accept_network_file(write_spec, pgm):
    network_path = write_spec("").with_name("row.uai")
    network_path.write_text("MARKOV 3  2 2 2  2  2 0 1  2 1 2  4 1 2 3 4  4 1 2 3 4")
    assert "0 -- 1 -- 2" in pgm("independent", network_path, 0, 2)
    assert pgm("independent", network_path, 0, 2, "--given", 1, "--json")["independent"]
    pgm("graph", network_path)
    assert network_path.with_suffix(".svg").read_text().count('class="edge"') == 2
