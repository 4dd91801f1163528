import pytest
from scipy import stats


@pytest.mark.parametrize("infinity", [".inf", ".Inf", ".INF"])
def test_yaml_infinity_is_accepted_as_bound(write_spec, pgm, infinity):
    spec = write_spec(f"""
        nodes:
          a: {{dist: "normal(0, 1)", lower: 0, upper: {infinity}}}
          b: {{dist: "normal(0, 1)", lower: -{infinity}, upper: +{infinity}}}
    """)
    expected = stats.halfnorm.logpdf(1) + stats.norm.logpdf(2)
    assert pgm("logp", spec, "a=1", "b=2", "--json")["logp"] == pytest.approx(expected)


def test_inline_inf_and_nan_parse_as_values_and_column_names(write_spec, pgm):
    spec = write_spec("""
        data: {t: {values: {y: [1, .nan, 2], inf: [.inf, 5, .Inf], nan: [a, b, .NaN]}}}
        nodes:
          m: normal(0, 1)
          y: {dist: "normal(m + is_missing(t.nan), 1)", observed: t.y, upper: t.inf}
    """)
    expected = stats.norm.logpdf([0, 1, 1]).sum()
    assert pgm("logp", spec, "m=0", "--json")["logp"] == pytest.approx(expected)


def test_negative_infinite_log_factor_gives_zero_probability(write_spec, pgm):
    spec = write_spec("""
        nodes: {s: {states: [0, 1]}}
        factors: {f: {log: "where(s == 1, -.inf, 0)"}}
    """)
    assert pgm("query", spec, "--json")["marginals"]["s"] == {"0": 1, "1": 0}


def test_infinite_max_time_disables_timeout(write_spec, pgm):
    spec = write_spec("{nodes: {a: 'normal(0, 1)'}, sampler: {max_time: .inf}}")
    assert pgm("run", spec, "--no-plots", "--json")["status"] == "converged"


def test_nan_in_expression_is_rejected(write_spec, pgm):
    spec = write_spec("nodes: {a: {dist: 'normal(0, 1)', upper: .nan}}")
    assert "`.nan` (NaN) is not allowed" in pgm("check", spec, status=2)
