import math

import numpy as np
import pytest
from scipy import special

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate

INTEGRALS = {
    "exp(-a * u), u, 0, 3": (1 - math.exp(-6)) / 2,
    "u^a, u, a, 0": -8 / 3,
    "1 / (1 + a * u^2), u, -30, 30": math.sqrt(2) * math.atan(30 * math.sqrt(2)),
    "exp(-a * u^2), u, -inf, inf": math.sqrt(math.pi / 2),
    "exp(-(u - 12 * a)^2), u, 0, inf": math.sqrt(math.pi),
    "exp(u), u, -inf, a": math.exp(2),
    "u^-1.5, u, inf, a": -math.sqrt(2),
    "exp(-u / (a * 1e6)) / 1e6, u, 0, inf": 2,
    "u^4 * exp(a * u) / (exp(a * u) - 1)^2, u, 0, inf": 4 * math.pi**4 / 15 / 32,
    "exp(-u), u, 0, where(a > 1, inf, 1)": 1,
    "integrate(u * v, v, 0, u), u, 0, a": 2,
    "a^2, a, 0, a": 8 / 3,
    "exp(-u) * u^0.3, u, 0, inf": special.gamma(1.3),
}
format_spec = "nodes: {{a: 'normal(0, 1)'}}\nfactors: {{f: {{log: 'integrate({})'}}}}".format


@pytest.mark.parametrize("arguments", INTEGRALS)
def test_integrals_are_accurate_to_eight_digits(pgm, write_spec, arguments):
    result = pgm("logp", write_spec(format_spec(arguments)), "a=2", "--json")
    assert result["terms"]["f"] == pytest.approx(INTEGRALS[arguments], rel=1e-8)


@pytest.mark.parametrize("arguments", ["a / u, u, 0, 1", "a / u, u, 1, inf", "sin(a * u) / u, u, 1, inf"])
def test_non_convergent_integral_fails_quadrature_check(pgm, write_spec, arguments):
    assert "changes when the quadrature points are doubled" in pgm(
        "logp", write_spec(format_spec(arguments)), "a=2", status=3
    )


def test_divergent_constant_integral_is_rejected(pgm, write_spec):
    assert "does not converge" in pgm("check", write_spec(format_spec("1 / u, u, 0, 1")), status=2)


def test_gradient_is_correct_despite_tail_overflow(build_model):
    model = (
        build_model(format_spec("u^3 / (exp(a * u) - 1), u, 0, inf")).refine_quadrature().refine_quadrature()
    )
    a = model.nodes["a"].variable
    (derivative,) = evaluate(build_gradient(model.extra_terms[0].log_weight, [a]), {a: np.array([2.0])})
    assert derivative[0] == pytest.approx(-4 * math.pi**4 / 15 / 32, rel=1e-6)


INTERP_SPEC = "data: {t: t.csv}\nnodes:\n  a: normal(0, 1)\n  b: interp(a, xp, a * fp)\n"


@pytest.mark.parametrize("knot_count", [1, 2, 3, 4, 5, 6, 17, 18])
def test_interp_matches_numpy(build_model, knot_count):
    rng = np.random.default_rng(knot_count)
    xp, fp = np.sort(rng.normal(size=knot_count)), rng.normal(size=knot_count)
    model = build_model(INTERP_SPEC, t="xp,fp\n" + "".join(f"{x},{f}\n" for x, f in zip(xp, fp, strict=True)))
    a, b, x = model.nodes["a"].variable, model.nodes["b"].expr, rng.uniform(-3, 3, 200)

    def compute_expected(x):
        return x * np.interp(x, xp, fp)

    assert evaluate([b], {a: np.append(x, xp)})[0] == pytest.approx(compute_expected(np.append(x, xp)))
    finite_differences = (compute_expected(x + 1e-7) - compute_expected(x - 1e-7)) / 2e-7
    assert evaluate(build_gradient(b, [a]), {a: x})[0] - finite_differences == pytest.approx(0, abs=1e-5)


def test_interp_error_reports_non_increasing_row(pgm, write_spec):
    output = pgm("check", write_spec(INTERP_SPEC, t="xp,fp\n1,0\n3,1\n2,5\n"), status=2)
    assert "t.csv:4" in output
    assert "2 follows 3" in output
