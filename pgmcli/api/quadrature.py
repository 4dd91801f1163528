"""Repeats a computation at higher quadrature orders until its integrals are accurate."""

from collections.abc import Callable

from pgmcli.model import ModelIR
from pgmcli.model.quadrature_error import Approximation


def refine_until_accurate[Result](
    model: ModelIR, compute: Callable[[ModelIR], tuple[Result, list[Approximation]]]
) -> tuple[Result, list[Approximation]]:
    """Call `compute` on refinements of `model`, until it returns no inaccurate rules or none is possible."""
    result, failed_rules = compute(model)
    while failed_rules and model.is_refinable:
        model = model.refine_quadrature()
        result, failed_rules = compute(model)
    return result, failed_rules
