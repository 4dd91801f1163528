"""Elementary and special functions on vectors. A lane's result never depends on the other lanes."""

import functools
import math
import sys
from collections.abc import Callable, Iterable

from pgmcli.expr.ops.elementwise import ScalarCall
from pgmcli.native.ir_builder import to_bits
from pgmcli.native.vector_math import coefficients, ir_vector, scalar_calls
from pgmcli.native.vector_math.coefficients import HALF_PI, LN2
from pgmcli.native.vector_math.ir_vector import FloatVector, IntVector, evaluate_polynomial, muladd

MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
ROUNDING_SHIFT = 1.5 * 2.0**MANTISSA_BITS  # adding it rounds to an integer, which is left in the lowest bits
EXPONENT_ORIGIN = 2.0**MANTISSA_BITS + EXPONENT_BIAS
RESCALE_EXPONENT = 64  # scaling by 2^64 or 2^-64 brings extreme arguments of a log into range


def define_routines(names: Iterable[str], width: int) -> str:
    """Return IR for each of `names`: the inlined `@pgm.NAME` and the equal, non-inlined `@pgm.NAME.cold`."""
    ir_by_name: dict[str, str] = {}
    for name in names:
        ir_by_name |= _define_routine(name, width)
    return "\n".join(ir_by_name.values())


@functools.cache
def _define_routine(name: str, width: int) -> dict[str, str]:
    body = ir_vector.FunctionBody(width)
    x = FloatVector(body, "%x")
    body.builder.emit_label(body.block)
    result = ROUTINES[name](x)
    ir_text = (
        f"define internal {x.ir_type} @pgm.{name}({x}) alwaysinline nounwind {{\n"
        f"{body.builder.to_text()}\nret {result}\n}}\n"
        f"define internal {x.ir_type} @pgm.{name}.cold({x}) noinline nounwind {{\n"
        f"%y = call {x.ir_type} @pgm.{name}({x})\nret {x.ir_type} %y\n}}"
    )
    return {name: ir_text, **body.helpers}


def _call_libm(name: str, x: FloatVector) -> FloatVector:
    call = ScalarCall("libm", name)
    function, ir_text = scalar_calls.define_wrapper(call, 1, x.body.width, namespace="rare")
    x.body.helpers[function] = ir_text
    return x.call_function(function)


def _round_quotient(x: FloatVector, unit: float, offset: int) -> tuple[FloatVector, IntVector]:
    """Return the integer k nearest to `x / unit`, and a word whose low bits hold k + `offset`."""
    shifted_quotient = muladd(x, 1 / unit, ROUNDING_SHIFT + offset)
    return shifted_quotient - (ROUNDING_SHIFT + offset), shifted_quotient.as_bits()


def _power_of_two(biased_exponent: IntVector) -> FloatVector:
    return (biased_exponent << MANTISSA_BITS).as_real()


def _decompose_exp(x: FloatVector, offset: int) -> tuple[FloatVector, IntVector]:
    """Return m and k + `offset`, where exp(x) = (1 + m) 2^k, by Cody and Waite's (1980) reduction."""
    k, exponent = _round_quotient(x, math.log(2), offset)
    r = muladd(k, -LN2[1], muladd(k, -LN2[0], x))
    return muladd(r * r, evaluate_polynomial(r, coefficients.EXP), r), exponent


def exp(x: FloatVector) -> FloatVector:
    m, exponent = _decompose_exp(x.clamp_min(-746).clamp_max(710), 2 * EXPONENT_BIAS)
    half_exponent = exponent >> 1  # 2^k itself may be out of range
    scale = _power_of_two(half_exponent)
    return muladd(m, scale, scale) * _power_of_two(exponent - half_exponent)


def exp_nonpositive(x: FloatVector) -> FloatVector:
    """Compute exp for `x` ≤ 0 or NaN. Results below 1.6e-308 are flushed to 0 by the zero exponent."""
    m, exponent = _decompose_exp(x.clamp_min(-709), EXPONENT_BIAS)
    scale = _power_of_two(exponent)
    return muladd(m, scale, scale)


def expm1(x: FloatVector) -> FloatVector:
    clamped_x = x.clamp_min(-40).clamp_max(710)
    k, exponent = _round_quotient(clamped_x, math.log(2), EXPONENT_BIAS - 1)
    high, low = muladd(k, -LN2[0], clamped_x), k * -LN2[1]
    r = high + low
    half_scale = _power_of_two(exponent)  # 2^k / 2, since 2^k may overflow where the result does not
    tail = muladd(r * r, evaluate_polynomial(r, coefficients.EXPM1), low)
    result = muladd(half_scale, tail, muladd(half_scale, high, half_scale - 0.5)) * 2
    return (abs(x) < 2.0**-54).select(x, result)


def _extract_exponent(x: FloatVector) -> IntVector:
    """Return the biased exponent k for which `x` / 2^k is between √½ and √2."""
    return (x.as_bits() + (to_bits(1) - to_bits(math.sqrt(0.5)))) >> MANTISSA_BITS


def _assemble_log(f: FloatVector, exponent: IntVector, origin: FloatVector | float) -> FloatVector:
    """Return log(2^k (1 + f)), where k is relative to `origin`. A non-finite `origin` propagates."""
    k = (exponent | to_bits(2.0**MANTISSA_BITS)).as_real() - origin
    s = f / (f + 2)
    z = s * s
    # log(1 + f) = 2 atanh(s), and 2s = f - s f leaves the rounding of s in a small term only.
    correction = muladd(z, evaluate_polynomial(z, coefficients.LOG), -f)
    return muladd(k, LN2[0], muladd(s, correction, muladd(k, LN2[1], f)))


def _compute_normal_log(x: FloatVector, origin: FloatVector | float = EXPONENT_ORIGIN) -> FloatVector:
    """Return log(`x`) for a positive, finite `x` that is not subnormal."""
    exponent = _extract_exponent(x)
    mantissa = (x.as_bits() + to_bits(1) - (exponent << MANTISSA_BITS)).as_real()
    return _assemble_log(mantissa - 1, exponent, origin)


def _compute_extreme_origin(x: FloatVector, power: int) -> FloatVector:
    """Return the origin that yields log(x) from x 2^`power`, or the IEEE result for a special `x`."""
    finite_origin = (x > 0).select(EXPONENT_ORIGIN + power, math.nan)
    return x.equals(0).select(math.inf, x.equals(math.inf).select(-math.inf, finite_origin))


def log(x: FloatVector) -> FloatVector:
    min_normal_bits = to_bits(sys.float_info.min)
    extreme_mask = x.as_bits() - min_normal_bits >= to_bits(math.inf) - min_normal_bits

    def rescale_extremes() -> list[FloatVector]:
        return [x * 2.0**RESCALE_EXPONENT, _compute_extreme_origin(x, RESCALE_EXPONENT)]

    return _compute_normal_log(*extreme_mask.select_unlikely([x, EXPONENT_ORIGIN], rescale_extremes))


def log1p(x: FloatVector) -> FloatVector:
    one_plus_x = x + 1

    def rescale_extremes() -> list[FloatVector]:
        scaled_x = (x.clamp_min(0).clamp_max(sys.float_info.max)) * 2.0**-RESCALE_EXPONENT
        return [scaled_x, scaled_x + 1, _compute_extreme_origin(one_plus_x, -RESCALE_EXPONENT)]

    extreme_mask = one_plus_x.as_bits() - 1 >= to_bits(2.0**1000)
    y, one_plus_x, origin = extreme_mask.select_unlikely([x, one_plus_x, EXPONENT_ORIGIN], rescale_extremes)
    exponent = _extract_exponent(one_plus_x)
    scale = _power_of_two((exponent ^ -1) + (2 * EXPONENT_BIAS + 1))  # 2^-k
    # f is computed from x directly, so the rounding of 1 + x does not affect it.
    return _assemble_log(muladd(y, scale, scale - 1), exponent, origin).call_intrinsic("copysign", x)


def _compute_sine(x: FloatVector, quarter_turns: int) -> FloatVector:
    """Return sin(x + `quarter_turns` π/2), for |x| up to 2^20."""
    k, quadrant = _round_quotient(x, math.pi / 2, quarter_turns)
    r, low = muladd(k, -HALF_PI[0], x), k * -HALF_PI[3]
    for pi_term in HALF_PI[1:3]:
        previous_r, r = r, muladd(k, -pi_term, r)
        low += muladd(k, -pi_term, previous_r - r)
    z = r * r
    sine = r + muladd(r * z, evaluate_polynomial(z, coefficients.SIN), low)
    cosine = muladd(z, evaluate_polynomial(z, coefficients.COS), -r * low) + 1
    return ((quadrant & 1 >= 1).select(cosine, sine).as_bits() ^ (quadrant >> 1 << 63)).as_real()


def sin(x: FloatVector) -> FloatVector:
    fast_result = x.equals(0).select(x, _compute_sine(x, 0))
    return (abs(x) > 2.0**20).select_unlikely([fast_result], lambda: [_call_libm("sin", x)])[0]


def cos(x: FloatVector) -> FloatVector:
    return (abs(x) > 2.0**20).select_unlikely([_compute_sine(x, 1)], lambda: [_call_libm("cos", x)])[0]


def lgamma(x: FloatVector) -> FloatVector:
    """Compute lgamma by Stirling's formula at `x + 4`, with the large terms cancelled analytically."""
    y = x + 4
    u = 1 / y
    rising_factorial = (x * u) * ((x + 1) * u) * (((x + 2) * u) * ((x + 3) * u))
    series = evaluate_polynomial(u * u, coefficients.LGAMMA)
    log_factorial = _compute_normal_log(rising_factorial * (math.exp(4.5) / math.sqrt(math.tau)))
    stirling = muladd(x - 0.5, _compute_normal_log(y) - 1, muladd(u, series, -log_factorial))
    fast_result = (x.equals(1) | x.equals(2)).select(0, stirling)
    return ((x < 1e-300) | (x > 1e300)).select_unlikely([fast_result], lambda: [_call_libm("lgamma", x)])[0]


def digamma(x: FloatVector) -> FloatVector:
    """Compute digamma by the asymptotic series at `x + 4`, reflecting `x` < 0. Negative poles give NaN."""

    def reflect_argument() -> list[FloatVector]:
        fraction = x - x.call_intrinsic("rint")
        cotangent = fraction.equals(0).select(math.nan, -math.pi / _call_libm("tan", fraction * math.pi))
        return [(x > 0).select(1, 1 - x), (x > 0).select(x, cotangent)]

    positive_x, reflection_term = ((x < 0) | x.equals(math.inf)).select_unlikely([x, 0], reflect_argument)
    y = positive_x + 4
    u = 1 / y
    w = u * u
    clamped_x = positive_x.clamp_max(1e30)  # above this the recurrence is negligible, and would overflow
    pair_product = clamped_x * (clamped_x + 3)
    # 1/x + ... + 1/(x + 3)
    reciprocal_sum = muladd(clamped_x, 4, 6) * (pair_product + 1) / (pair_product * (pair_product + 2))
    series = muladd(w, evaluate_polynomial(w, coefficients.DIGAMMA), u * 0.5)
    return _compute_normal_log(y) - series - reciprocal_sum + reflection_term


def erfcx(x: FloatVector) -> FloatVector:
    """Compute erfcx by one polynomial for `x` ≥ 0, in the variable of Shepherd and Laframboise (1981)."""
    magnitude = abs(x)
    u = 1 / (magnitude + 4)
    positive_result = x.equals(0).select(1, evaluate_polynomial(muladd(u, -8, 1), coefficients.ERFCX) * u)
    # The high half of the bits of x has an exact square; the low half enters through a short series.
    clamped_x = magnitude.clamp_max(27)
    high = (clamped_x.as_bits() & -(1 << 27)).as_real()
    twice_exp_low = evaluate_polynomial((clamped_x - high) * (clamped_x + high), (2, 2, 1, 1 / 3))
    return (x < 0).select(muladd(exp(high * high), twice_exp_low, -positive_result), positive_result)


ROUTINES: dict[str, Callable[[FloatVector], FloatVector]] = {
    routine.__name__: routine
    for routine in (exp, exp_nonpositive, expm1, log, log1p, sin, cos, lgamma, digamma, erfcx)
}
