"""Probability distributions, written as expressions."""

from pgmcli.distributions import bounded, discrete, positive, real  # noqa: F401  (registers `FAMILIES`)
from pgmcli.distributions.base import Distribution, DrawContext, Requirement, Univariate
from pgmcli.distributions.combinators import Mixture, Truncated
from pgmcli.distributions.correlation import Lkj
from pgmcli.distributions.elliptical import Elliptical, MvNormal, MvStudentT
from pgmcli.distributions.scalar import FAMILIES, Family, ScalarFamily
from pgmcli.distributions.vector import Categorical, Dirichlet, Multinomial

__all__ = [
    "FAMILIES",
    "Categorical",
    "Dirichlet",
    "Distribution",
    "DrawContext",
    "Elliptical",
    "Family",
    "Lkj",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "MvStudentT",
    "Requirement",
    "ScalarFamily",
    "Truncated",
    "Univariate",
]
