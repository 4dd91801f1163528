"""Interval analysis: static bounds on the values of expressions."""

import math

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Expr, Input, count_elements, to_expr, toposort
from pgmcli.expr.ops.arithmetic import BOOLEAN_RANGE, is_condition, multiply, where
from pgmcli.expr.ops.elementwise import REALS, Operation, Range
from pgmcli.expr.ops.indexing import CumulativeSum, Reduce, Take, stop_gradient
from pgmcli.expr.ops.scan import Scan


class RangeAnalysis:
    """A map from a node to its `Range`, or to None if it may be NaN. Inputs are assumed finite."""

    def __init__(self) -> None:
        self._ranges: dict[Expr, Range | None] = {}
        self._is_continuous: dict[Expr, bool] = {}

    def assume_range(self, variable: Expr, bounds: Range, is_discrete: bool = False) -> None:
        self._ranges[variable] = bounds
        self._is_continuous[variable] = not is_discrete

    def is_continuous(self, root: Expr) -> bool:
        """Return whether `root` varies continuously with a continuous input, rather than discretely."""
        for node in toposort([root], lambda node: not node.is_fixed and node not in self._is_continuous):
            if node not in self._is_continuous:
                op, args = node.op, node.args
                if isinstance(op, Take | Operation) and not getattr(op, "partials", None):
                    is_gather_or_identity = isinstance(op, Take) or op is stop_gradient
                    args = args[1:] if op is where else args[:1] if is_gather_or_identity else ()
                arg_flags = (self._is_continuous[arg] for arg in args)  # lazy: a fixed node is not expanded
                self._is_continuous[node] = not node.is_fixed and (not node.args or any(arg_flags))
        return self._is_continuous[root]

    def fold_condition(self, condition: Expr) -> Expr:
        """Return a literal if `condition` is always true or always false, and otherwise `condition`."""
        bounds = self(condition)
        if bounds is None or (bounds.low <= 0 <= bounds.high and bounds.low != bounds.high):
            return condition
        return to_expr(bounds.low != 0)

    def __call__(self, root: Expr) -> Range | None:
        if root not in self._ranges:
            with np.errstate(all="ignore"):
                for node in toposort([root], lambda node: not node.is_fixed and node not in self._ranges):
                    if node not in self._ranges and (node is root or not node.is_fixed):
                        self._ranges[node] = self._compute_range(node)
        return self._ranges[root]

    def is_at_least(self, node: Expr, low: float) -> bool:
        bounds = self(node)
        return bounds is not None and bounds.low >= low

    def is_finite(self, node: Expr) -> bool:
        bounds = self(node)
        return bounds is not None and bounds.is_finite

    def _compute_range(self, node: Expr) -> Range | None:
        op = node.op
        if isinstance(op, Scan):
            return None
        if node.is_fixed:
            values = evaluate_fixed(node)
            bounds = Range(float(values.min()), float(values.max())) if values.size else REALS
            return None if math.isnan(bounds.low) else bounds
        if isinstance(op, Input):
            return REALS
        arg_ranges = [self(arg) for arg in (node.args[:1] if isinstance(op, Take) else node.args)]
        if isinstance(op, Operation):
            result = op.range(*arg_ranges) if op.range and None not in arg_ranges else None
            return result or (BOOLEAN_RANGE if is_condition(node) else None)
        if not arg_ranges or arg_ranges[0] is None:
            return None
        if isinstance(op, Take) or (isinstance(op, Reduce) and op.kind == "max"):
            return arg_ranges[0]
        assert multiply.range
        if isinstance(op, CumulativeSum):
            return multiply.range(arg_ranges[0], Range(1, op.axis.size))
        if isinstance(op, Reduce) and op.kind == "sum":
            term_count = count_elements(op.reduced_axes)
            return multiply.range(arg_ranges[0], Range(0 if op.target_axes else term_count, term_count))
        return None
