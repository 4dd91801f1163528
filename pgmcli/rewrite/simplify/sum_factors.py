"""Builds the sum of the factors in a form that is optimised for speed.

At this outermost level NaN and -inf both mean zero density, and only absolute error matters.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from pgmcli.expr.analysis.affine import WeightedTerms, split_terms, sum_terms
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.autodiff import split_factors
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axes, Axis, Expr, count_elements, drop_axes, make_data, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.elementwise import MIN_FLOAT, Operation, Routine
from pgmcli.expr.ops.indexing import LOG_SUMS, Reduce, reduce_axes, reduce_sum, restrict, stop_gradient
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.rewrite.simplify.strength_reduction import reduce_strength

MIN_PRODUCT_LENGTH = 8  # from this many elements, one log of a product is cheaper than a sum of logs
# The argument must be at most 0. Results below 1e-307 may be flushed to 0.
exp_nonpositive = Operation("exp_nonpositive", np.exp, lambda r, x: (r,), Routine("exp_nonpositive"))


def build_optimised_sum(factors: Sequence[Factor]) -> Expr:
    optimiser = _SumOptimiser()
    log_densities = reduce_strength([factor.log_density for factor in factors], optimiser.ranges)
    pairs = zip(log_densities, factors, strict=True)
    return ops.add_all(optimiser.sum_expr(log_density, factor.axes, True) for log_density, factor in pairs)


class _SumOptimiser:
    def __init__(self) -> None:
        self.ranges = RangeAnalysis()

    def sum_expr(self, expr: Expr, axes: Axes, has_positive_weight: bool) -> Expr:
        """Sum `expr` over `axes`. With `has_positive_weight`, -inf in `expr` means zero density."""
        sums: WeightedTerms = {}
        for term, weight in split_terms(expr).items():
            term_sum = self._sum_term(term, axes, has_positive_weight and weight > 0)
            sums[term_sum] = sums.get(term_sum, 0) + weight
        return sum_terms(sums)

    def _sum_term(self, term: Expr, axes: Axes, has_positive_weight: bool) -> Expr:
        op, args = term.op, term.args
        if term.is_fixed:
            return reduce_sum(term, axes)
        if op is ops.where and args[2].literal == -math.inf and has_positive_weight:
            constraints = (reduce_sum(ops.mask_log_prob(x, 0), x.axes) for x in ops.split_conjuncts(args[0]))
            return self.sum_expr(args[1], axes, has_positive_weight) + ops.add_all(constraints)
        if op is ops.where and args[0].is_fixed and len(args[0].axes) == 1 and args[0].axes[0] in axes:
            return self._sum_by_branch(term, axes, has_positive_weight)
        match op:
            case Reduce(kind="sum", target_axes=()) if set(op.reduced_axes).isdisjoint(axes):
                return self.sum_expr(args[0], (*axes, *op.reduced_axes), has_positive_weight)
        if count_elements(term.axes) < MIN_PRODUCT_LENGTH:
            return reduce_sum(term, axes)
        if op in LOG_SUMS.values():
            return reduce_axes(f"sum_{op}", args[0], axes)
        if op is ops.softplus and self.ranges.is_finite(args[0]):
            magnitude = abs(args[0])
            linear_sum = 0.5 * reduce_sum(args[0] + magnitude, axes)
            return linear_sum + reduce_axes("sum_log1p", exp_nonpositive(-magnitude), axes)
        if op is ops.logaddexp and has_positive_weight:
            return self._sum_mixture(term, axes)
        invariant_factor, varying_factor = split_factors(term, axes)
        if varying_factor is term:
            return reduce_sum(term, axes)
        return invariant_factor * self.sum_expr(varying_factor, axes, False)

    def _sum_by_branch(self, conditional: Expr, axes: Axes, has_positive_weight: bool) -> Expr:
        """Sum each branch of `conditional` over only the rows that select it."""
        condition, *branches = conditional.args
        (axis,), true_mask = condition.axes, evaluate_fixed(condition) != 0
        result = to_expr(0)
        for branch, rows in zip(branches, map(np.flatnonzero, (true_mask, ~true_mask)), strict=True):
            if len(rows):
                branch_axis = Axis(axis.name, len(rows))
                branch = restrict(branch, {axis: make_data(rows, [branch_axis])})
                (branch,) = reduce_strength([branch], self.ranges)
                result += self.sum_expr(branch, (*drop_axes(axes, [axis]), branch_axis), has_positive_weight)
        return result

    def _sum_mixture(self, log_sum: Expr, axes: Axes) -> Expr:
        """Sum `log_sum` with scales outside the exponents to save logs; two components need one `exp`."""
        components = [split_terms(component) for component in _flatten_logaddexp(log_sum)]
        shared_terms = components[0]
        for component in components[1:]:
            shared_terms = {term: k for term, k in shared_terms.items() if component.get(term) == k}
        weights, exponents = [], []
        for component in components:
            own_terms = {term: k for term, k in component.items() if term not in shared_terms}
            scales = {term: k for term, k in own_terms.items() if self._is_log_scale(term, k)}
            factors = (1 / x.args[0] if k == -1 else ops.sqrt(1 / x.args[0]) for x, k in scales.items())
            weights.append(reduce(ops.multiply, factors, to_expr(1)))
            exponents.append(sum_terms({term: k for term, k in own_terms.items() if term not in scales}))
        if len(exponents) == 2:
            is_first_larger, difference = exponents[0] > exponents[1], exponents[0] - exponents[1]
            max_exponent = ops.where(is_first_larger, *exponents)
            ratio = exp_nonpositive(ops.where(is_first_larger, -difference, difference))
            larger_term = ops.where(is_first_larger, *weights)
            scaled_density = larger_term + ops.where(is_first_larger, *weights[::-1]) * ratio
        else:
            max_exponent = stop_gradient(reduce(ops.maximum, exponents))
            scaled_terms = []
            for weight, x in zip(weights, exponents, strict=True):
                difference = x - max_exponent
                if not self.ranges.is_finite(x):  # excludes the gradient of a zero-probability component
                    difference = ops.mask_log_prob(~ops.equal(x, -math.inf), difference)
                scaled_terms.append(weight * exp_nonpositive(difference))
            scaled_density = ops.add_all(scaled_terms)
        log_scale = self.sum_expr(sum_terms(shared_terms), axes, True) + reduce_sum(max_exponent, axes)
        return log_scale + reduce_axes("sum_log", scaled_density, axes)

    def _is_log_scale(self, term: Expr, weight: float) -> bool:
        if term.op is not ops.log or term.is_fixed or count_elements(term.axes) < MIN_PRODUCT_LENGTH:
            return False
        return weight in (-1, -0.5) and self.ranges.is_at_least(term.args[0], MIN_FLOAT)


def _flatten_logaddexp(log_sum: Expr) -> list[Expr]:
    operands = []
    while log_sum.op is ops.logaddexp:
        log_sum, last_operand = log_sum.args
        operands.append(last_operand)
    return [log_sum, *reversed(operands)]
