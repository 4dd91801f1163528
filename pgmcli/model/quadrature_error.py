"""Records the quadrature rules of a model, and estimates their errors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from pgmcli.errors import Location
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, find_inputs, substitute, to_expr
from pgmcli.expr.ops.arithmetic import equal, where
from pgmcli.expr.ops.indexing import reduce_max
from pgmcli.failures import Failure

MAX_QUADRATURE_ORDER = 32
MAX_QUADRATURE_TERMS = 10_000_000  # over all elements; a larger rule is not refined


@dataclass(frozen=True)
class Approximation:
    description: str
    location: Location
    coarse_estimate: Expr  # used by the model
    fine_estimate: Expr  # uses twice as many quadrature points
    tolerance: float
    magnitude: Expr = field(default_factory=lambda: to_expr(1))  # `tolerance` is relative to it

    @property
    def failure(self) -> Failure:
        return Failure("inaccurate_quadrature", detail=f"{self.description} ({self.location})")

    def compute_max_error_ratio(self) -> Expr:
        ratios = self.compute_error_ratios()
        return reduce_max(ratios, ratios.axes)

    def compute_error_ratios(self) -> Expr:
        """Return each element's estimated error divided by its tolerance. The result is never NaN."""
        ratio = abs(self.coarse_estimate - self.fine_estimate) / (self.tolerance * self.magnitude)
        is_equal = equal(self.coarse_estimate, self.fine_estimate) | ~(
            equal(self.coarse_estimate, self.coarse_estimate) | equal(self.fine_estimate, self.fine_estimate)
        )
        return where(is_equal, 0, where(equal(ratio, ratio), ratio, math.inf))


@dataclass
class QuadratureState:
    order: int = 1
    approximations: list[Approximation] = field(default_factory=list)

    def substitute_placeholders(self, replacements: Mapping[Expr, Expr]) -> None:
        """Apply `replacements` to the placeholder variables in each recorded approximation."""
        for index, rule in enumerate(self.approximations):
            coarse, fine, magnitude = substitute(
                [rule.coarse_estimate, rule.fine_estimate, rule.magnitude], replacements
            )
            self.approximations[index] = replace(
                rule, coarse_estimate=coarse, fine_estimate=fine, magnitude=magnitude
            )


def find_inaccurate_rules(
    rules: Iterable[Approximation], values: Mapping[Expr, Array]
) -> list[Approximation]:
    """Return the `rules` that exceed their tolerance at `values`, skipping any with unbound variables."""
    active_rules = (rule for rule in rules if values.keys() >= set(find_inputs(rule.coarse_estimate)))
    return [rule for rule in active_rules if evaluate([rule.compute_max_error_ratio()], values)[0].max() > 1]
