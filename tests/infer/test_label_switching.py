import numpy as np
import pytest
from answers import assert_moments

from pgmcli.infer.label_switching import break_label_symmetry
from pgmcli.rewrite import make_plan


def generate_csv(centres=(-4, 4), sds=1, row_count=120):
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % len(centres)
    x, noise = rng.uniform(-3, 3, row_count), rng.standard_normal(row_count)
    y = np.take(centres, labels) + np.broadcast_to(sds, len(centres))[labels] * noise
    response = 1 + np.take(centres, labels) * x + noise
    return "x,y,line,g\n" + "".join(
        f"{a},{b},{c},g{d}\n" for a, b, c, d in zip(x, y, response, labels, strict=True)
    )


def build_plate_spec(
    size=2, mu="dist: 'normal(0, 10)'", y="normal(mu[z], s[z])", column="y", z_options="", extra_nodes=""
):
    return f"""
data: {{rows: rows.csv}}
plates: {{k: {size}}}
nodes:
  w: {{plate: k, dist: 'dirichlet(2, over=k)'}}
  s: {{plate: k, dist: 'lognormal(0, 1)'}}
  mu: {{plate: k, {mu}}}
  z: {{plate: rows, dist: 'categorical(w, over=k)'{z_options}}}
  out: {{dist: '{y}', observed: {column}}}
{extra_nodes}"""


def build_scalar_spec(w="beta(2, 2)", y="mixture([w, 1 - w], [normal(a, s), normal(b, t)])", extra_nodes=""):
    return f"""
data: {{rows: rows.csv}}
nodes:
  w: {w}
  a: normal(0, 10)
  b: normal(0, 10)
  s: lognormal(0, 1)
  t: lognormal(0, 1)
  out: {{dist: '{y}', observed: y}}
{extra_nodes}"""


SECOND_MIXTURE_NODES = """
  v: beta(2, 2)
  c: normal(0, 10)
  d: normal(0, 10)
  other: {dist: 'mixture([v, 1 - v], [normal(c * x, 1), normal(d * x, 1)])', observed: line}"""
INTERCEPT_NODE = "  c: {plate: k, dist: 'normal(0, 10)'}"
INDICATOR_NODE = "  z: {plate: rows, dist: 'bernoulli(w)'}"
THREE_CLUSTER_CSV, SIX_CLUSTER_CSV = (
    generate_csv((-6, 0, 6)),
    generate_csv((-20, -12, -4, 4, 12, 20), row_count=240),
)
HMM_SPEC = """
data: {rows: rows.csv}
plates: {k: 3, next: {like: k}}
nodes:
  move: {plate: [k, next], dist: 'dirichlet(1, over=next)'}
  mu: {plate: k, dist: 'normal(0, 10)'}
  z:
    plate: rows
    first: categorical(stack([1/3, 1/3, 1/3], next), over=next)
    dist: categorical(move[shift(z, rows), :], over=next)
  out: {dist: 'normal(mu[z], 1)', observed: y}"""
DIFFUSE_PRIOR_SPEC = build_plate_spec(mu="dist: 'normal(0, 1000)'").replace(
    "lognormal(0, 1)", "gamma(0.001, 0.001)"
)
SYMMETRIC_CASES = {
    "two": (build_plate_spec(), generate_csv(), ["increasing order of `mu`"]),
    "six": (build_plate_spec(6), SIX_CLUSTER_CSV, ["increasing order of `mu`"]),
    "many rows": (build_plate_spec(), generate_csv(row_count=5000), ["increasing order of `mu`"]),
    "vague": (DIFFUSE_PRIOR_SPEC, generate_csv(), ["`mu`"]),
    "vague and far": (DIFFUSE_PRIOR_SPEC, generate_csv((1000, 1010)), ["`mu`"]),
    "widths": (build_plate_spec(), generate_csv((0, 0), (0.2, 5)), ["increasing order of `s`"]),
    "sampled labels": (
        build_plate_spec(z_options=", marginalise: false"),
        generate_csv(),
        ["increasing order of `mu`"],
    ),
    "lines": (
        build_plate_spec(y="normal(c[z] + mu[z] * x, s[z])", column="line", extra_nodes=INTERCEPT_NODE),
        generate_csv(),
        ["`mu`"],
    ),
    "partial": (
        build_plate_spec(3, "dist: 'normal(0, stack([10, 1, 10], k))'"),
        THREE_CLUSTER_CSV,
        ["`mu[1] < mu[3]`"],
    ),
    "chain": (HMM_SPEC, THREE_CLUSTER_CSV, ["increasing order of `mu`"]),
    "scalars": (build_scalar_spec(), generate_csv(), ["`a < b`"]),
    "where": (
        build_scalar_spec(y="normal(where(z, a, b), where(z, s, t))", extra_nodes=INDICATOR_NODE),
        generate_csv(),
        ["`a < b`"],
    ),
    "two mixtures": (
        build_scalar_spec(extra_nodes=SECOND_MIXTURE_NODES),
        generate_csv(),
        ["`a < b`", "`c < d`"],
    ),
}
ASYMMETRIC_SPECS = {
    "ordered": build_plate_spec(mu="dist: 'normal(0, 10)', ordered: k"),
    "unlike priors": build_plate_spec(mu="dist: 'normal(0, stack([10, 10.1], k))'"),
    "unlike weights": build_scalar_spec(w="beta(2, 2.1)"),
    "outliers": build_scalar_spec(y="mixture([w, 1 - w], [normal(a + b * x, s), normal(0, 10 * t)])"),
    "only a sum is measured": build_scalar_spec(
        y="mixture([w, 1 - w], [student_t(4, a + b, s * t), normal(0, 9)])"
    ),
    "groups with the same data": """
plates: {g: 2}
nodes:
  w: beta(2, 5)
  m: {plate: g, dist: 'normal(0, 1)'}
  y: {plate: g, dist: 'mixture([w, 1 - w], [normal(m, 1), normal(0, 9)])', observed: 3}""",
}


@pytest.mark.parametrize(("spec", "csv_text", "expected"), SYMMETRIC_CASES.values(), ids=SYMMETRIC_CASES)
def test_components_are_ordered_by_best_separated_parameter(build_model, spec, csv_text, expected):
    notes = sorted(break_label_symmetry(make_plan(build_model(spec, rows=csv_text)), 1).model.scope.notes)
    assert len(notes) == len(expected)
    assert all(fragment in note for fragment, note in zip(expected, notes, strict=True)), notes


@pytest.mark.parametrize("spec", ASYMMETRIC_SPECS.values(), ids=ASYMMETRIC_SPECS)
def test_asymmetric_model_is_not_relabelled(build_model, spec):
    plan = make_plan(build_model(spec, rows=generate_csv()))
    assert break_label_symmetry(plan, 1) is plan


def test_single_observed_label_breaks_symmetry(build_model):
    csv_text = "y,known\n" + "".join(f"{i % 2 * 8 - 4 + np.sin(i)},{'1' * (i == 7)}\n" for i in range(9000))
    plan = make_plan(build_model(build_plate_spec(z_options=", observed: known"), rows=csv_text))
    assert break_label_symmetry(plan, 1) is plan


def test_run_reports_moments_of_each_relabelled_component(write_spec, pgm):
    csv_text = generate_csv((-8, 8))
    spec = write_spec(build_scalar_spec(y="mixture([w, 1 - w], [normal(a, 1), normal(b, 1)])"), rows=csv_text)
    assert "can swap labels" in pgm("run", spec, "--no-plots", "--out", "out")
    y, precision = np.array([float(line.split(",")[1]) for line in csv_text.split()[1:]]), 60 + 1 / 100
    lower_moments, upper_moments = ((y[offset::2].sum() / precision, precision**-0.5) for offset in (0, 1))
    assert_moments("out", a=lower_moments, b=upper_moments, w=(0.5, 0.5 / np.sqrt(125)))
