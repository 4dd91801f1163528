"""The gamma, error and Bessel functions, and functions derived from them."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pgmcli.expr.graph import Array, Expr, Operand, to_expr
from pgmcli.expr.ops import elementwise
from pgmcli.expr.ops.arithmetic import POSITIVE_RANGE, exp, floor, log, log1p, mask_log_prob, square, where
from pgmcli.expr.ops.elementwise import Expansion, Operation, Routine, import_special, make_bounded_rule
from pgmcli.expr.ops.transcendental import apply_sign, expm1, sin

LOG_2 = math.log(2)
LOG_2PI = math.log(2 * math.pi)
LOG_SQRT_2PI = 0.5 * LOG_2PI
SQRT_HALF = math.sqrt(0.5)
MAX_SCALAR_CALLS = 20_000  # up to this array size, `math` is much faster than importing SciPy

_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(12)]
_EVEN_BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6]


def log_difference(log_a: Expr, log_b: Expr) -> Expr:
    """Return `log(exp(log_a) - exp(log_b))`, or -inf where `log_a <= log_b`."""
    return mask_log_prob(log_b < log_a, log_a + log(-expm1(log_b - log_a)))


def log_complement(log_p: Expr) -> Expr:
    """Return `log(1 - p)` given `log_p`."""
    return where(log_p < -LOG_2, log1p(-exp(log_p)), log(-expm1(log_p)))


def log_rising(a: Expr, k: Operand) -> Expr:
    """Return `lgamma(a + k) - lgamma(a)`, by Stirling's series where the terms would cancel."""
    stirling_series = (a + k - 0.5) * log1p(k / a) + k * (log(a) - 1) - k / (12 * a) / (a + k)
    return where(a < 1e4, lgamma(a + k) - lgamma(a), stirling_series)


def log_beta(a: Expr, b: Expr) -> Expr:
    min_shape, max_shape = where(a < b, a, b), where(a < b, b, a)
    return lgamma(min_shape) - log_rising(max_shape, min_shape)


def trigamma(x: Expr) -> Expr:
    """Evaluate at `x` by reflection, recurrence and the asymptotic series (Abramowitz and Stegun, 6.4)."""
    y = where(x < 0, 1 - x, x)
    reciprocal = 1 / (y + 10)
    series = _evaluate_polynomial(square(reciprocal), _EVEN_BERNOULLI)
    value = reciprocal * (1 + reciprocal * (0.5 + reciprocal * series))
    for shift in reversed(range(10)):
        value += 1 / square(y + shift)
    return where(x < 0, square(math.pi / sin(math.pi * (x - floor(x)))) - value, value)


def log_scaled_i0(x: Expr) -> Expr:
    """Return `log(I0(x)) - x` for `x >= 0`."""
    return log(_i0e(x))


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    value = to_expr(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + coefficient
    return value


def _compute_scalar_lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except ValueError, OverflowError:
        return math.inf


def _dispatch_by_size(scalar_function: Callable[[float], float], scipy_name: str) -> Callable[..., Array]:
    def evaluate_function(x: Array) -> Array:
        if np.size(x) > MAX_SCALAR_CALLS:
            return import_special(scipy_name)(x)
        return np.fromiter(map(scalar_function, np.ravel(x).tolist()), float).reshape(np.shape(x))

    return evaluate_function


_lgamma = _dispatch_by_size(_compute_scalar_lgamma, "gammaln")
_erf = _dispatch_by_size(math.erf, "erf")
_normal_cdf = _dispatch_by_size(lambda x: 0.5 * math.erfc(-SQRT_HALF * x), "ndtr")


def _log_normal_cdf(x: Array) -> Array:
    if np.size(x) > MAX_SCALAR_CALLS or np.any((x < -30) & np.isfinite(x)):
        return import_special("log_ndtr")(x)
    tail = _normal_cdf(-np.abs(x))
    return np.where(x < 0, np.log(tail), np.log1p(-tail))


def _compute_gaussian_kernel(x: Expr) -> Expr:
    return exp(-0.5 * square(x))


def _compute_scaled_sf(x: Expr) -> Expr:
    """Return the standard normal survival function at `abs(x)`, divided by `_compute_gaussian_kernel(x)`."""
    return 0.5 * erfcx(SQRT_HALF * abs(x))


def _expand_erf(x: Expr) -> Expr:
    tail_value = apply_sign(x, 1 - exp(-square(x)) * erfcx(abs(x)))
    return where(abs(x) < 0.5, x * _evaluate_polynomial(square(x), _ERF_SERIES), tail_value)


def _expand_normal_cdf(x: Expr) -> Expr:
    tail = _compute_gaussian_kernel(x) * _compute_scaled_sf(x)
    return where(x < 0, tail, 1 - tail)


def _expand_log_normal_cdf(x: Expr) -> Expr:
    tail = _compute_gaussian_kernel(x) * _compute_scaled_sf(x)
    complement = 1 - tail
    rounding_error = (1 - complement) - tail  # compensates, so one `log` covers both signs of x
    log_scaled_cdf = log(where(x < 0, _compute_scaled_sf(x), complement))
    return log_scaled_cdf + where(x < 0, -0.5 * square(x), rounding_error)


def _expand_inverse_mills(x: Expr) -> Expr:
    scaled_cdf = where(x < 0, _compute_scaled_sf(x), 1 - _compute_gaussian_kernel(x) * _compute_scaled_sf(x))
    return math.exp(-LOG_SQRT_2PI) * where(x < 0, 1, _compute_gaussian_kernel(x)) / scaled_cdf


def _make_positive_rule(low: float, high: float) -> elementwise.RangeRule:
    """Return the range rule of a function that maps positive, finite arguments into `[low, high]`."""
    return lambda x: elementwise.Range(low, high) if x.low > 0 and x.is_finite else None


def _define_bessel(name: str, partials: Callable[..., Sequence[Expr]], low: float) -> Operation:
    range_rule = make_bounded_rule(low, 1)
    return Operation(name, import_special(name), partials, elementwise.ScalarCall("scipy", name), range_rule)


_lgamma_rule = _make_positive_rule(-0.125, elementwise.MAX_FLOAT)
lgamma: Operation = elementwise.define_unary(
    "lgamma", _lgamma, lambda r, x: (digamma(x),), Routine("lgamma"), _lgamma_rule
)
_digamma_rule = _make_positive_rule(-elementwise.MAX_FLOAT, 710)
digamma: Operation = Operation(
    "digamma", import_special("psi"), lambda r, x: (trigamma(x),), Routine("digamma"), _digamma_rule
)
erfcx: Operation = Operation(
    "erfcx",
    import_special("erfcx"),
    lambda r, x: (2 * x * r - 2 / math.sqrt(math.pi),),
    Routine("erfcx"),
    make_bounded_rule(*POSITIVE_RANGE),
)
erf: Operation = elementwise.define_monotone(
    "erf", _erf, lambda r, x: (2 / math.sqrt(math.pi) * exp(-square(x)),), Expansion(_expand_erf)
)
normal_cdf: Operation = elementwise.define_unary(
    "normal_cdf",
    _normal_cdf,
    lambda r, x: (math.exp(-LOG_SQRT_2PI) * _compute_gaussian_kernel(x),),
    Expansion(_expand_normal_cdf),
    make_bounded_rule(0, 1),
)
log_normal_cdf: Operation = Operation(
    "log_normal_cdf",
    _log_normal_cdf,
    lambda r, x: (inverse_mills(x),),
    Expansion(_expand_log_normal_cdf),
    make_bounded_rule(-elementwise.MAX_FLOAT, 0),
)
# The standard normal density divided by its CDF.
inverse_mills: Operation = Operation(
    "inverse_mills",
    lambda x: math.sqrt(2 / math.pi) / erfcx.value(-SQRT_HALF * x),
    lambda r, x: (where(x < -500, 1 / square(x) - 1, -r * (x + r)),),  # `x + r` cancels in the tail
    Expansion(_expand_inverse_mills),
    make_bounded_rule(0, elementwise.MAX_FLOAT),
)
_i0e: Operation = _define_bessel("i0e", lambda r, x: (_i1e(x) - r,), low=elementwise.MIN_FLOAT)
_i1e: Operation = _define_bessel("i1e", lambda r, x: (_i0e(x) - r - where(x, r / x, 0.5),), low=-1)
