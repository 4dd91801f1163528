"""Logs of the regularised incomplete gamma and beta functions.

SciPy computes each above `UNDERFLOW_THRESHOLD`. Below it, a few terms of the continued fraction (DLMF 8.9.1,
8.9.2 and 8.17.22) have converged, and are evaluated in log space.
"""

import functools
import inspect
import math
from collections.abc import Callable

import numpy as np

from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, make_input, to_expr
from pgmcli.expr.ops.arithmetic import exp, log, minimum, mul_no_nan, sigmoid, softplus, sqrt, where
from pgmcli.expr.ops.elementwise import Expansion, Operation, PartialsRule, ScalarCall, import_special
from pgmcli.expr.ops.indexing import stop_gradient
from pgmcli.expr.ops.special import lgamma, log_beta

UNDERFLOW_THRESHOLD = 1e-200
FRACTION_DEPTH = 6  # of a continued fraction, in pairs of terms

# These operations appear only in expansions, which are never differentiated.
_gammainc, _gammaincc, _betainc, _betaincc = (
    Operation(name, import_special(name), None, ScalarCall("scipy", name))
    for name in ("gammainc", "gammaincc", "betainc", "betaincc")
)


def _define_operation(name: str, formula: Callable[..., Expr], partials: PartialsRule) -> Operation:
    """Define an operation that is evaluated by `formula` but differentiated by `partials`."""

    @functools.cache
    def build_graph() -> tuple[list[Expr], Expr]:
        inputs = [make_input(parameter) for parameter in inspect.signature(formula).parameters]
        return inputs, formula(*inputs)

    def evaluate_formula(*arrays: Array) -> Array:
        inputs, result = build_graph()
        broadcast_args = np.broadcast_arrays(*arrays)
        values = dict(zip(inputs, map(np.ravel, broadcast_args), strict=True))
        return evaluate([result], values)[0].reshape(broadcast_args[0].shape)

    return Operation(name, evaluate_formula, partials, Expansion(formula))


def _differentiate_by_shape(function: Callable[[Expr], Expr], shape: Expr, relative_scale: Expr) -> Expr:
    """Differentiate `function` at `shape` by a fourth-order central difference.

    `relative_scale` is the relative change of `shape` that shifts the bulk of the distribution.
    """
    step = stop_gradient(2e-3 * shape * minimum(relative_scale, 1))
    differences = [function(shape + k * step) - function(shape - k * step) for k in (1, 2)]
    return (8 * differences[0] - differences[1]) / (12 * step)


def _compute_log_tail(probability: Expr, tail_log: Expr) -> Expr:
    return where(probability < UNDERFLOW_THRESHOLD, tail_log, log(probability))


def _compute_log_gamma_prefactor(a: Expr, x: Expr) -> Expr:
    return where(x < math.inf, mul_no_nan(a, log(x)) - x, -math.inf)


def _expand_gamma_lower(a: Expr, x: Expr) -> Expr:
    fraction = a + 2 * FRACTION_DEPTH
    for k in reversed(range(FRACTION_DEPTH)):
        fraction = a + 2 * k - (a + k) * x / (a + (2 * k + 1) + (k + 1) * x / fraction)
    return _compute_log_tail(_gammainc(a, x), _compute_log_gamma_prefactor(a, x) - lgamma(a) - log(fraction))


def _expand_gamma_upper(a: Expr, x: Expr) -> Expr:
    fraction = x - a + (2 * FRACTION_DEPTH + 1)
    for k in range(FRACTION_DEPTH, 0, -1):
        fraction = x - a + (2 * k - 1) - k * (k - a) / fraction
    return _compute_log_tail(_gammaincc(a, x), _compute_log_gamma_prefactor(a, x) - lgamma(a) - log(fraction))


def _define_gamma_tail(name: str, formula: Callable[..., Expr], sign: int) -> Operation:
    def build_partials(r: Expr, a: Expr, x: Expr) -> tuple[Expr, Expr]:
        x_partial = sign * exp(_compute_log_gamma_prefactor(a - 1, x) - lgamma(a) - r)
        return _differentiate_by_shape(lambda shape: tail_op(shape, x), a, 1 / sqrt(a)), x_partial

    tail_op: Operation = _define_operation(name, formula, build_partials)
    return tail_op


def _compute_log_beta_prefactor(a: Expr, b: Expr, logit: Expr) -> Expr:
    return -a * softplus(-logit) - b * softplus(logit) - log_beta(a, b)


def _expand_beta_lower(a: Expr, b: Expr, logit: Expr) -> Expr:
    x, is_near_one = sigmoid(logit), logit > 7  # near 1, only 1 - x retains precision
    # The unselected call receives the argument 0, for which it returns immediately.
    direct_value = _betainc(a, b, where(is_near_one, 0, x))
    reflected_value = _betaincc(b, a, where(is_near_one, sigmoid(-logit), 0))
    fraction = to_expr(1)
    for k in reversed(range(FRACTION_DEPTH)):
        odd_term = (a + k) / (a + 2 * k) * (a + b + k) / (a + (2 * k + 1))
        even_term = (k + 1) / (a + (2 * k + 1)) * (b - (k + 1)) / (a + (2 * k + 2))
        fraction = 1 - odd_term * x / (1 + even_term * x / fraction)
    probability = where(is_near_one, reflected_value, direct_value)
    return _compute_log_tail(probability, _compute_log_beta_prefactor(a, b, logit) - log(a * fraction))


def _build_beta_partials(r: Expr, a: Expr, b: Expr, logit: Expr) -> tuple[Expr, Expr, Expr]:
    relative_scale = sqrt(1 / a + 1 / b)
    return (
        _differentiate_by_shape(lambda shape: log_beta_lower(shape, b, logit), a, relative_scale),
        _differentiate_by_shape(lambda shape: log_beta_lower(a, shape, logit), b, relative_scale),
        exp(_compute_log_beta_prefactor(a, b, logit) - r),
    )


log_gamma_lower = _define_gamma_tail("log_gamma_lower", _expand_gamma_lower, 1)  # log P(a, x)
log_gamma_upper = _define_gamma_tail("log_gamma_upper", _expand_gamma_upper, -1)  # log Q(a, x)
# log I_x(a, b), with arguments (a, b, logit(x)). The arguments (b, a, -logit(x)) give the upper tail.
log_beta_lower: Operation = _define_operation("log_beta_lower", _expand_beta_lower, _build_beta_partials)
