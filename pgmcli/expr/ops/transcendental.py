"""Trigonometric, hyperbolic and other elementary functions besides `exp` and `log`."""

import math

import numpy as np

from pgmcli.expr.graph import Expr
from pgmcli.expr.ops import arithmetic
from pgmcli.expr.ops.arithmetic import equal, exp, log, maximum, minimum, sqrt, square, where
from pgmcli.expr.ops.elementwise import (
    MAX_FLOAT,
    Expansion,
    Function,
    Operation,
    Range,
    Routine,
    ScalarCall,
    define_binary,
    define_monotone,
    define_unary,
    make_bounded_rule,
    make_monotone_rule,
)


def apply_sign(x: Expr, magnitude: Expr) -> Expr:
    return where(x < 0, -magnitude, magnitude)


def _expand_sinh(x: Expr) -> Expr:
    expm1_abs = expm1(abs(x))
    return apply_sign(x, 0.5 * expm1_abs * (1 + 1 / (1 + expm1_abs)))


def _expand_cosh(x: Expr) -> Expr:
    exp_abs = exp(abs(x))
    return 0.5 * exp_abs + 0.5 / exp_abs


def _expand_tanh(x: Expr) -> Expr:
    expm1_term = expm1(-2 * abs(x))
    return apply_sign(x, abs(expm1_term) / (2 + expm1_term))


def _expand_hypot(a: Expr, b: Expr) -> Expr:
    min_abs, max_abs = minimum(abs(a), abs(b)), maximum(abs(a), abs(b))
    return max_abs * sqrt(1 + square(where(equal(min_abs, max_abs), 1, min_abs / max_abs)))


def _compute_hypot_range(a: Range, b: Range) -> Range | None:
    if not (a.is_finite and b.is_finite):
        return None
    bounds = zip(arithmetic.compute_abs_range(a), arithmetic.compute_abs_range(b), strict=True)
    return Range(*(min(math.hypot(*pair), MAX_FLOAT) for pair in bounds))


def _define_inverse_sine(name: str, value: Function, sign: int) -> Operation:
    def build_partials(r: Expr, x: Expr) -> tuple[Expr]:
        return (sign * (1 / sqrt((1 - x) * (1 + x))),)

    return define_monotone(name, value, build_partials, ScalarCall("libm", name), domain=Range(-1, 1))


def _differentiate_atan2(r: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
    radius = hypot(x, y)
    return x / radius / radius, -(y / radius / radius)


expm1: Operation = define_monotone("expm1", np.expm1, lambda r, x: (exp(x),), Routine("expm1"))
_log10_rule = make_monotone_rule(np.log10, arithmetic.POSITIVE_RANGE)
_log10_lowering = Expansion(lambda x: log(x) / math.log(10))
log10 = define_unary("log10", np.log10, lambda r, x: (math.log10(math.e) / x,), _log10_lowering, _log10_rule)
_sine_rule = make_bounded_rule(-1, 1)
sin: Operation = define_unary("sin", np.sin, lambda r, x: (cos(x),), Routine("sin"), _sine_rule)
cos: Operation = define_unary("cos", np.cos, lambda r, x: (-sin(x),), Routine("cos"), _sine_rule)
_tan_rule = make_bounded_rule(-MAX_FLOAT, MAX_FLOAT)
tan = define_unary(
    "tan", np.tan, lambda r, x: (1 + square(r),), Expansion(lambda x: sin(x) / cos(x)), _tan_rule
)
asin = _define_inverse_sine("asin", np.arcsin, 1)
acos = _define_inverse_sine("acos", np.arccos, -1)
atan = define_monotone("atan", np.arctan, lambda r, x: (1 / (1 + square(x)),), ScalarCall("libm", "atan"))
_atan2_rule = make_bounded_rule(-math.pi, math.pi)
_atan2_call = ScalarCall("libm", "atan2")
atan2 = Operation("atan2", np.arctan2, _differentiate_atan2, _atan2_call, _atan2_rule, parameters=("y", "x"))
sinh: Operation = define_monotone("sinh", np.sinh, lambda r, x: (cosh(x),), Expansion(_expand_sinh))
cosh: Operation = define_unary(
    "cosh", np.cosh, lambda r, x: (sinh(x),), Expansion(_expand_cosh), make_bounded_rule(1, MAX_FLOAT)
)
tanh: Operation = define_monotone("tanh", np.tanh, lambda r, x: (1 - square(r),), Expansion(_expand_tanh))
hypot: Operation = define_binary(
    "hypot",
    lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, np.hypot(a, b)),  # C's hypot(inf, NaN) is inf
    lambda r, a, b: (a * where(r, 1 / r, 0), b * where(r, 1 / r, 0)),
    Expansion(_expand_hypot),
    _compute_hypot_range,
)
