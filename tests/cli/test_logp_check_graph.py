import json
import math
from pathlib import Path

import pytest
from scipy import stats

SPEC = """
data: {t: t.csv}
plates: {k: [lo, hi]}
nodes:
  mu: {plate: k, dist: 'normal(0, 2)', ordered: k}
  s: {dist: 'normal(0, 1)', lower: 0}
  z: {plate: t, dist: 'categorical([0.3, 0.7], over=k)'}
  y: {dist: 'normal(mu[z], s)', observed: y, is_upper_limit: limit}
"""
TABLE = "y,limit\n1.5,0\n0.2,1\n,0\n"


def test_logp_terms_match_scipy(write_spec, pgm):
    spec = write_spec(SPEC, t=TABLE)
    Path("at.json").write_text(json.dumps({"mu": [-1, 1], "z": ["hi", "lo", "lo"], "s": 9}))
    result = pgm("logp", spec, "s=0.5", "--at", "at.json", "--json")
    expected_terms = {
        "mu": stats.norm.logpdf([-1, 1], 0, 2).sum() + math.log(2),
        "s": stats.halfnorm.logpdf(0.5),
        "z": math.log(0.7 * 0.3 * 0.3),
        "y": stats.norm.logpdf(1.5, 1, 0.5) + stats.norm.logcdf(0.2, -1, 0.5),
    }
    assert result["terms"] == pytest.approx(expected_terms)
    assert result["logp"] == pytest.approx(sum(expected_terms.values()))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["s=1"], "no value is given for `mu`, `z`"),
        (["s=one", "mu=0", "z=lo"], "takes numbers, not `one`"),
        (["s=1", "mu=[1,2,3]", "z=lo"], "lists of shape [2]"),
        (["s=1", "mu=0", "z=mid"], "`mid` is not a state"),
        (["s"], "NODE=VALUE"),
    ],
)
def test_logp_rejects_invalid_point(write_spec, pgm, values, message):
    assert message in pgm("logp", write_spec(SPEC, t=TABLE), *values, status=2)


def test_check_lists_errors_as_json(write_spec, pgm):
    assert pgm("check", write_spec(SPEC, t=TABLE), "--json") == {"errors": []}
    (error,) = pgm("check", "spec.yaml", "--data", "t=gone.csv", "--json", status=2)["errors"]
    assert "gone.csv" in error["message"]


def test_graph_renders_structure_only_spec(write_spec, pgm):
    spec = write_spec("nodes: {a: {}, b: {observed: true}}\nedges: [a -> b]")
    pgm("graph", spec)
    assert "<svg" in Path("spec.svg").read_text()
    assert "no `dist` or `value`" in pgm("run", spec, status=2)
