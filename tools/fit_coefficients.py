"""Fit the polynomial coefficients of the vectorised mathematical functions.

Usage: python tools/fit_coefficients.py > pgmcli/native/vector_math/coefficients.py

Each polynomial interpolates at Chebyshev nodes, which approximates the minimax fit. No node coincides with a
removable singularity.
"""

from mpmath import mp

mp.dps = 80


def compute_exp_remainder(r):
    return (mp.expm1(r) - r) / r**2


def compute_log_remainder(z):
    return 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def compute_sin_remainder(z):
    return (mp.sinc(mp.sqrt(z)) - 1) / z


def compute_cos_remainder(z):
    return (mp.cos(mp.sqrt(z)) - 1) / z


def compute_lgamma_remainder(w):
    y = 1 / mp.sqrt(w)
    return y * (mp.loggamma(y) - (y - 0.5) * mp.log(y) + y - mp.log(2 * mp.pi) / 2)


def compute_digamma_remainder(w):
    y = 1 / mp.sqrt(w)
    return (mp.log(y) - 1 / (2 * y) - mp.digamma(y)) / w


def compute_scaled_erfcx(t):
    x = 4 * (1 + t) / (1 - t)
    return (x + 4) * mp.exp(x**2) * mp.erfc(x)


def fit_polynomial(function, lower, upper, term_count):
    nodes = [
        (lower + upper + (upper - lower) * mp.cospi((k + mp.mpf(0.5)) / term_count)) / 2
        for k in range(term_count)
    ]
    vandermonde = mp.matrix([[node**k for k in range(term_count)] for node in nodes])
    return mp.lu_solve(vandermonde, [function(node) for node in nodes])


def split_constant(value, term_count):
    """Yield `term_count` terms that sum to `value`.

    All but the last have 33 significant bits, so their products with 20-bit integers are exact.
    """
    for _ in range(term_count - 1):
        ulp = mp.ldexp(1, mp.frexp(value)[1] - 33)
        term = mp.floor(value / ulp) * ulp
        yield term
        value -= term
    yield value


COEFFICIENT_TABLES = {
    "LN2": ("log(2), in pieces", split_constant(mp.log(2), 2)),
    "HALF_PI": ("π/2, in pieces", split_constant(mp.pi / 2, 4)),
    "EXP": (
        "exp(r) = 1 + r + r² P(r), for |r| ≤ log(2)/2",
        fit_polynomial(compute_exp_remainder, -0.3466, 0.3466, 10),
    ),
    "EXPM1": (
        "The same, closely enough to leave out the 1",
        fit_polynomial(compute_exp_remainder, -0.3466, 0.3466, 12),
    ),
    "LOG": (
        "2 atanh(s) = 2s + s³ P(s²), for |s| ≤ 3 - √8",
        fit_polynomial(compute_log_remainder, 0, 0.02944, 7),
    ),
    "SIN": ("sin(r) = r + r³ P(r²), for |r| ≤ π/4", fit_polynomial(compute_sin_remainder, 0, 0.617, 6)),
    "COS": ("cos(r) = 1 + r² P(r²), for |r| ≤ π/4", fit_polynomial(compute_cos_remainder, 0, 0.617, 7)),
    "LGAMMA": (
        "lgamma(y) = (y - ½) log(y) - y + log(2π)/2 + P(1/y²)/y, for y ≥ 4",
        fit_polynomial(compute_lgamma_remainder, 0, 1 / 16, 8),
    ),
    "DIGAMMA": (
        "digamma(y) = log(y) - 1/(2y) - P(1/y²)/y², for y ≥ 4",
        fit_polynomial(compute_digamma_remainder, 0, 1 / 16, 8),
    ),
    "ERFCX": (
        "erfcx(x) = P((x - 4)/(x + 4))/(x + 4), for x ≥ 0",
        fit_polynomial(compute_scaled_erfcx, -1, 1, 22),
    ),
}

if __name__ == "__main__":
    print('"""Written by tools/fit_coefficients.py. A polynomial P starts with its constant term."""')
    for name, (description, coefficients) in COEFFICIENT_TABLES.items():
        print(f"\n# {description}\n{name} = (", *(f"    {float(n)!r}," for n in coefficients), ")", sep="\n")
