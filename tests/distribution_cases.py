"""Test cases for every scalar distribution family, with test points and a reference log density."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import integrate, special, stats

from pgmcli.distributions import FAMILIES, Family
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import make_input

INTEGER_ARGUMENTS = {"binomial": {"n"}, "betabinomial": {"n"}, "discrete_uniform": {"low", "high"}}


@dataclass(frozen=True)
class DistributionCase:
    family: Family
    args: tuple[float, ...]
    points: tuple[float, ...]  # in the support, away from nonsmooth points
    tail_points: tuple[float, ...]
    breakpoints: tuple[float, ...]  # where the density is not smooth, or has a narrow peak
    reference_log_density: Callable

    def __str__(self):
        named_arguments = zip(self.family.parameters, self.args, strict=True)
        return f"{self.family.name}({','.join(f'{name}={value:g}' for name, value in named_arguments)})"

    @property
    def distribution(self):
        return self.family(*self.args)

    @property
    def differentiable_indices(self):
        """The indices of the arguments that can be perturbed in both directions."""
        integer_names = INTEGER_ARGUMENTS.get(self.family.name, ())
        return [
            index
            for index, (name, value) in enumerate(zip(self.family.parameters, self.args, strict=True))
            if name not in integer_names and math.isfinite(value) and (value or name in ("mu", "alpha"))
        ]


def evaluate_on_arrays(function, *columns):
    """Evaluate `function`, which takes expressions, on the broadcast arrays `columns`."""
    arrays = np.broadcast_arrays(*(np.asarray(column, dtype=float) for column in columns))
    inputs = [make_input("input") for _ in arrays]
    (result,) = evaluate([function(*inputs)], dict(zip(inputs, map(np.ravel, arrays), strict=True)))
    return np.broadcast_to(result, arrays[0].size).reshape(arrays[0].shape)


def _make_case(name, reference, points, tail_points=(), breakpoints=(), **args):
    (family,) = (
        parameterisation
        for parameterisation in FAMILIES[name]
        if set(parameterisation.parameters) == set(args)
    )
    log_density = getattr(reference, "logpdf", None) or getattr(reference, "logpmf", reference)
    return DistributionCase(
        family, tuple(args[key] for key in family.parameters), points, tail_points, breakpoints, log_density
    )


def _normalise_kernel(log_kernel, *edges):
    def log_density(x):
        intervals = itertools.pairwise(edges)
        normaliser = sum(
            integrate.quad(lambda t: np.exp(log_kernel(t)), a, b, epsabs=0, epsrel=1e-12)[0]
            for a, b in intervals
        )
        return log_kernel(np.asarray(x)) - np.log(normaliser)

    return log_density


def _make_power_law(exponent, low, high):
    return _normalise_kernel(lambda x: exponent * np.log(x), low, high)


_INF = math.inf
_HUBER = _normalise_kernel(lambda x: -special.huber(1.5, (x - 1) / 2), -_INF, -2, 4, _INF)
_SPLIT_NORMAL = _normalise_kernel(lambda x: -0.5 * ((x - 1) / np.where(x < 1, 0.5, 2)) ** 2, -_INF, 1, _INF)
_REAL_POINTS = (-4.5, -0.3, 1.2, 3.1, 7)
_POSITIVE_POINTS = (0.02, 0.7, 2.5, 9)
_ANGLES = (-3, -1.1, 0.2, 1.9, 3.1)

CASES = [
    _make_case("normal", stats.norm(1, 2), (*_REAL_POINTS, 1), (-150, 200), mu=1, sigma=2),
    _make_case("student_t", stats.t(3.5, 1, 2), (*_REAL_POINTS, 1), (-1e4, 1e4), nu=3.5, mu=1, sigma=2),
    _make_case("student_t", stats.t(3e4, 1, 2), _REAL_POINTS, (-100, 120), nu=3e4, mu=1, sigma=2),
    _make_case("cauchy", stats.cauchy(1, 2), (*_REAL_POINTS, 1), (-1e4, 1e4), mu=1, scale=2),
    _make_case("laplace", stats.laplace(1, 2), _REAL_POINTS, (-1000, 1000), (1,), mu=1, scale=2),
    _make_case("logistic", stats.logistic(1, 2), (*_REAL_POINTS, 1), (-2000, 2000), mu=1, scale=2),
    _make_case("gennorm", stats.gennorm(0.7, 1, 2), _REAL_POINTS, (-1e3, 1e3), (1,), mu=1, scale=2, p=0.7),
    _make_case("gennorm", stats.gennorm(4, 1, 2), (*_REAL_POINTS, 1), (-15, 14), mu=1, scale=2, p=4),
    _make_case("huber", _HUBER, (*_REAL_POINTS, 1), (-1500, 1500), (-2, 4), mu=1, scale=2, k=1.5),
    _make_case("skewnormal", stats.skewnorm(4, 1, 2), (*_REAL_POINTS, 1), (-30, 100), mu=1, sigma=2, alpha=4),
    _make_case(
        "skewnormal", stats.skewnorm(-30, 1, 2), (-4, 0.9, 1.1), (-90, 5), (1,), mu=1, sigma=2, alpha=-30
    ),
    _make_case("skewnormal", stats.norm(1, 2), _REAL_POINTS, mu=1, sigma=2, alpha=0),
    _make_case(
        "splitnormal", _SPLIT_NORMAL, _REAL_POINTS, (-30, 100), (1,), mu=1, sigma_minus=0.5, sigma_plus=2
    ),
    _make_case("halfnormal", stats.halfnorm(0, 2), _POSITIVE_POINTS, (1e-30, 100), sigma=2),
    _make_case("halfcauchy", stats.halfcauchy(0, 2), _POSITIVE_POINTS, (1e-30, 1e4), scale=2),
    _make_case(
        "halfstudent_t",
        lambda x: stats.t.logpdf(x, 3, 0, 2) + math.log(2),
        _POSITIVE_POINTS,
        (1e-30, 1e4),
        nu=3,
        sigma=2,
    ),
    _make_case(
        "lognormal", stats.lognorm(0.6, 0, math.exp(0.4)), _POSITIVE_POINTS, (1e-12, 1e3), mu=0.4, sigma=0.6
    ),
    _make_case("exponential", stats.expon(0, 2), _POSITIVE_POINTS, (1e-30, 3000), rate=0.5),
    _make_case("gamma", stats.gamma(2.5, 0, 0.5), _POSITIVE_POINTS, (1e-150, 600), shape=2.5, rate=2),
    _make_case("gamma", stats.gamma(0.4, 0, 0.5), _POSITIVE_POINTS, (1e-30, 600), shape=0.4, rate=2),
    _make_case("gamma", stats.gamma(5000, 0, 0.5), (2450, 2510), (1200, 4500), (2500,), shape=5000, rate=2),
    _make_case("invgamma", stats.invgamma(3, 0, 2), _POSITIVE_POINTS, (0.002, 1e4), shape=3, scale=2),
    _make_case("chi2", stats.chi2(3), _POSITIVE_POINTS, (1e-30, 2000), nu=3),
    _make_case("scaled_inv_chi2", stats.invgamma(2.5, 0, 1.5), _POSITIVE_POINTS, (0.002, 1e4), nu=5, s2=0.6),
    _make_case("weibull", stats.weibull_min(1.7, 0, 2), _POSITIVE_POINTS, (1e-30, 150), shape=1.7, scale=2),
    _make_case("pareto", stats.pareto(2.5, 0, 1.5), (1.6, 3, 20), (1.5001, 1e4), minimum=1.5, alpha=2.5),
    _make_case("uniform", stats.uniform(-1, 4), (-0.9, 0.5, 2.9), low=-1, high=3),
    _make_case("loguniform", stats.loguniform(0.1, 50), (0.2, 3, 49), low=0.1, high=50),
    *(
        _make_case("powerlaw", _make_power_law(index, 0.5, 20), (0.6, 3, 19), index=index, low=0.5, high=20)
        for index in (-2.35, -1.005, -1, -1 + 1e-9, 1.5)
    ),
    _make_case("powerlaw", _make_power_law(2, 0, 3), (0.1, 1, 2.9), (1e-30,), index=2, low=0, high=3),
    _make_case("powerlaw", stats.pareto(2, 0, 0.5), (0.6, 3, 19), (1e4,), index=-3, low=0.5, high=_INF),
    _make_case("beta", stats.beta(2, 5), (0.01, 0.3, 0.9), (1e-150, 0.9999), a=2, b=5),
    _make_case("beta", stats.beta(0.5, 1.5), (0.01, 0.3, 0.9), (1e-30,), a=0.5, b=1.5),
    _make_case("beta", stats.beta(3000, 2000), (0.59, 0.61), (0.2, 0.9), (0.6,), a=3000, b=2000),
    _make_case("vonmises", stats.vonmises(2, 0), _ANGLES, mu=0, kappa=2),
    _make_case("vonmises", stats.vonmises(18, 8.5), _ANGLES, (), (2.2,), mu=8.5, kappa=18),
    _make_case("vonmises", stats.vonmises(900, -1), (-1.05, -0.99), (-3, 0.5, 3), (-1,), mu=-1, kappa=900),
    _make_case("vonmises", stats.uniform(-math.pi, 2 * math.pi), _ANGLES, mu=1, kappa=0),
    _make_case("bernoulli", stats.bernoulli(0.3), (0, 1), p=0.3),
    _make_case("bernoulli", stats.bernoulli(special.expit(1.2)), (0, 1), logit=1.2),
    _make_case("binomial", stats.binom(12, 0.3), (0, 4, 11, 12), n=12, p=0.3),
    _make_case("binomial", stats.binom(20000, 0.3), (5900, 6050), (10, 3000, 9500), n=20000, p=0.3),
    _make_case("binomial", stats.binom(12, special.expit(-0.8)), (0, 4, 12), n=12, logit=-0.8),
    _make_case("betabinomial", stats.betabinom(15, 0.7, 2), (0, 4, 14, 15), n=15, a=0.7, b=2),
    _make_case("poisson", stats.poisson(3.5), (0, 3, 9), (400,), rate=3.5),
    _make_case("poisson", stats.poisson(math.exp(7)), (1050, 1120), (0, 100, 3000), log=7),
    _make_case("negbinomial", stats.nbinom(1.5, 1.5 / 5.5), (0, 3, 20), (3000,), mu=4, phi=1.5),
    _make_case("negbinomial", stats.nbinom(2e4, 2e4 / (2e4 + 4)), (0, 3, 12), (300,), mu=4, phi=2e4),
    _make_case("discrete_uniform", stats.randint(-2, 6), (-2, 0, 5), low=-2, high=5),
]
