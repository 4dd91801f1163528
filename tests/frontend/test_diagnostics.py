import re

import pytest

from pgmcli.errors import InputError

SPEC_PREFIX = "data: {t: t.csv}\nplates: {k: [a, b]}\nnodes:\n"
TABLE = "x,y,e,g\n1,2,0.5,a\n2,,,b\n3,4.5,1,c\n"

EXPECTED_ERRORS = {
    "m: normal(0, 1)\n  n: normal(mm, 1)": r"spec.yaml:5:13: .*`mm` is not a node.*did you mean `m`",
    "a: normal(b, 1)\n  b: normal(c, 1)\n  c: a + 1": r"cycle: (\w) -> \w -> \w -> \1",
    "a: normal(x, 1)": r"is indexed by plate `t`, but `a` is indexed by no plate",
    "a: normal(0, -1)": r"`sigma` of `a` \(normal\) must be positive.*, but is -1",
    "a: nromal(0, 1)": r"did you mean `normal`",
    "a: normal(0, sd=1)": r"has no argument `sd`",
    "a: {dist: 'normal(y, 1)', observed: x}": r"t.csv:3.*column `y` is empty",
    "a: {dist: 'poisson(2)', observed: y}": r"t.csv:4.*cannot be 4.5",
    "a: {dist: 'normal(0, 1)', observed: log(1 - x)}": r"t.csv:2.*not a finite number",
    "a: {plate: k, dist: 'normal(0, 1)'}\n  b: a[g]": r"t.csv:4.*`c`, which is not a label of plate `k`",
    "a: {plate: k, value: [1, 2, 3]}": r"3 items, but plate `k` has 2",
    "a: sum(x, k)": r"not by `k`",
    "a: {states: [u, v], table: [0.5, 0.6]}": r"sums to 1.1",
    "a: {states: [u, v], table: [0.5, 0.5]}\n  b: a == 'w'": r"never equals `w`",
    "a: normal(0, 1)\n  b: normal(a, 1)\nedges: [b -> a]": r"`a` does not use `b`",
    "a: normal(0, 1)\nreport: {parameters: [aa]}": r"`aa` is not a node",
}


@pytest.mark.parametrize("nodes", EXPECTED_ERRORS)
def test_invalid_model_reports_message_and_location(build_model, nodes):
    with pytest.raises(InputError) as exc_info:
        build_model(f"{SPEC_PREFIX}  {nodes}\n", t=TABLE)
    assert re.search(EXPECTED_ERRORS[nodes], str(exc_info.value), re.DOTALL), exc_info.value


def test_observed_column_without_table_names_missing_table(build_model):
    with pytest.raises(InputError, match="`y` is not a column, since the spec has no table"):
        build_model("nodes:\n  y: {dist: 'normal(0, 1)', observed: y}\n")


def test_all_diagnostics_are_reported_without_cascading(build_model):
    with pytest.raises(InputError) as exc_info:
        build_model("nodes:\n  a: normal(p, q)\n  b: normal(a, 1)\n  c: gamma(1)\n")
    assert [
        (diagnostic.location.line, diagnostic.location.column) for diagnostic in exc_info.value.diagnostics
    ] == [
        (2, 13),
        (2, 16),
        (4, 6),
    ]


def test_missing_sigma_is_accepted_for_missing_observation(build_model):
    model = build_model(
        f"{SPEC_PREFIX}  m: normal(0, 1)\n  y: {{dist: 'normal(m, e)', observed: y}}\n", t=TABLE
    )
    assert [node.name for node in model.latent_nodes] == ["m", "y"]
