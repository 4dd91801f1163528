"""Check quadrature rules against rules with twice the nodes, and refine the inaccurate ones."""

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.label_switching import break_label_symmetry
from pgmcli.model.quadrature_error import Approximation
from pgmcli.rewrite import Plan, make_plan
from pgmcli.target.recovery import Recoverer

CHECKED_POINTS = 48
MAX_MARGINALISATION_ORDER = 2  # above it, sampling a latent is cheaper than integrating it out


def find_inaccurate_rules(
    recoverer: Recoverer, points: Array, rng: np.random.Generator
) -> list[Approximation]:
    """Return the rules that exceed their tolerance at a subsample of `points`, `[point, coordinate]`."""
    rules = recoverer.plan.graph.approximations
    test_points = points[:: -(-len(points) // CHECKED_POINTS)]
    outputs = [(rule.compute_max_error_ratio(), ()) for rule in rules]
    error_ratios = recoverer.draw_outputs(outputs, test_points, rng)
    return [rule for rule, error_ratio in zip(rules, error_ratios, strict=True) if error_ratio.max() > 1]


def refine_plan(plan: Plan, failed_rules: list[Approximation], jobs: int) -> Plan | None:
    """Return `plan` with `failed_rules` refined, or None if they are at their maximum order."""
    model = plan.model
    are_model_rules = set(map(id, failed_rules)) <= set(map(id, model.approximations))
    if not are_model_rules and model.quadrature_order >= MAX_MARGINALISATION_ORDER:
        for rule in failed_rules:
            model.scope.notes.append(f"{rule.description} was inaccurate, so its latent was sampled")
        return make_plan(model, use_quadrature=False)
    if not model.is_refinable:
        return None
    uses_quadrature = len(plan.graph.approximations) > len(model.approximations)
    return break_label_symmetry(make_plan(model.refine_quadrature(), uses_quadrature), jobs)
