"""Detects latent-dependent arguments outside their domains, and explains a zero density."""

import threading
from collections import Counter
from typing import NamedTuple

import numpy as np

from pgmcli.distributions import Requirement
from pgmcli.distributions.base import SUM_TO_ONE, SYMMETRIC
from pgmcli.errors import InputError
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, count_elements, find_inputs, make_data, substitute, toposort
from pgmcli.expr.ops.arithmetic import and_all, split_conjuncts
from pgmcli.expr.ops.indexing import reduce_all
from pgmcli.failures import Failure
from pgmcli.frontend.declarations.validation import MAX_ASSIGNMENTS, check_node, format_argument_error
from pgmcli.model import Node
from pgmcli.model.provenance import ErrorLocator
from pgmcli.rewrite import Plan
from pgmcli.target.evaluator import BatchEvaluator, unpack_values
from pgmcli.target.recovery import PriorSampler, Recoverer, compute_batch_size

PRIOR_DRAWS = 256
MAX_POINTS_PER_BATCH = 64
MAX_STORED_VALUES = 1 << 17
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Knuth's multiplicative hash
OVERFLOW_THRESHOLD = 1e100  # a violation at larger values is floating-point overflow, not a model error


class UnprovenConstraint(NamedTuple):
    """A requirement that may be violated, in one joint state of the marginalised discrete nodes."""

    node: Node
    requirement: Requirement
    condition: Expr  # a function of the free variables
    value: Expr
    is_masked: bool  # another state or component can keep the density positive despite a violation


def find_unproven_constraints(plan: Plan) -> list[UnprovenConstraint]:
    values = plan.values
    constraints = []
    for node in plan.model.random_nodes:
        for requirement in node.predictable_dist.get_requirements():
            conjuncts = (c for c in split_conjuncts(requirement.condition) if c.is_variable)
            condition = and_all(map(plan.ranges.fold_condition, conjuncts))
            if not condition.is_variable:
                continue
            unbound_inputs = (variable for variable in find_inputs(condition) if variable not in values)
            for state in plan.model.scope.enumerate_assignments(unbound_inputs, MAX_ASSIGNMENTS):
                exprs = substitute([condition | node.exempt_mask, requirement.value], state)
                if exprs[0].literal != 1 and set(find_inputs(*exprs)) <= values.keys():
                    is_valid, value = substitute(exprs, values)
                    is_masked = bool(state) or requirement.is_local
                    constraints.append(UnprovenConstraint(node, requirement, is_valid, value, is_masked))
    return constraints


def check_constraints_on_prior(plan: Plan) -> None:
    """Reject a simplex, symmetry or per-row state constraint that prior draws consistently violate."""
    for node, requirement, condition, value, is_masked in find_unproven_constraints(plan):
        reads_columns = bool(plan.model.scope.find_columns(value))
        if requirement.message not in (SUM_TO_ONE, SYMMETRIC) and not (is_masked and reads_columns):
            continue
        batch_size = compute_batch_size(max(plan.dimension_count, count_elements(condition.axes)))
        points = PriorSampler(plan).draw_points(min(PRIOR_DRAWS, 8 * batch_size), np.random.default_rng(0))
        values = unpack_values(points[np.isfinite(points).all(axis=1)], plan.free_variables)
        is_satisfied = evaluate([condition], values)[0]
        locator = ErrorLocator(plan.model.scope, values)
        # A diffuse prior may make an asymmetry smaller than the rounding error in some draws.
        chance_count = len(is_satisfied) / 2 if requirement.message == SYMMETRIC else 0
        mask = is_satisfied.sum(axis=0) <= chance_count
        if len(is_satisfied) and (element := locator.find_first(make_data(mask, condition.axes), value)):
            location = plan.model.argument_locations[node.name].get(requirement.value, node.location)
            message = format_argument_error(node, requirement, locator.evaluate_at(value, element))
            message += " in a draw from the prior" * value.is_variable
            raise locator.make_error(message, element, location, value)


class DomainErrorCounter:
    """Counts, for each node, the points at which an argument of its distribution is outside its domain."""

    checkpointed = ("_counts", "_point_count", "_rejected")

    def __init__(self, plan: Plan) -> None:
        self._free = plan.free_variables
        self._rejected = [np.empty((0, plan.dimension_count))]
        self._max_rejected = max(MAX_POINTS_PER_BATCH, MAX_STORED_VALUES // max(1, plan.dimension_count))
        constraints = find_unproven_constraints(plan)
        self._has_masked = any(constraint.is_masked for constraint in constraints)
        self._violations: dict[str, Expr] = {}
        for node, _, condition, value, _ in constraints:
            is_violated = ~reduce_all(condition | (abs(value) > OVERFLOW_THRESHOLD), condition.axes)
            self._violations[node.name] = is_violated | self._violations.get(node.name, 0)
        sizes = (count_elements(expr.axes) for expr in toposort(self._violations.values()))
        self._batch_size = compute_batch_size(max(sizes, default=1))
        self._evaluator = BatchEvaluator(plan.ranges, 1)
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._point_count = 0

    def record_points(self, points: Array, log_densities: Array) -> None:
        if (zero_mask := np.isneginf(log_densities)).any():
            with self._lock:
                self._rejected.append(points[zero_mask][-MAX_POINTS_PER_BATCH:])
                if len(self._rejected) * MAX_POINTS_PER_BATCH > 4 * self._max_rejected:
                    self._rejected = [self.get_rejected_points()]
        if not self._violations:
            return
        candidates = points[(zero_mask | self._has_masked) & np.isfinite(points).all(axis=1)]
        with self._lock:
            self._point_count += len(points)
            for start in range(0, len(candidates), self._batch_size):
                batch = candidates[start : start + self._batch_size]
                masks = self._evaluator(list(self._violations.values()), unpack_values(batch, self._free))
                for name, mask in zip(self._violations, masks, strict=True):
                    self._counts[name] += int(np.broadcast_to(mask, len(batch)).sum())

    def get_rejected_points(self) -> Array:
        """Return a sample of zero-density points, selected by hash to be independent of thread order."""
        points = np.concatenate(self._rejected, dtype=float)
        hashes = (points.view(np.uint64) * HASH_MULTIPLIER).sum(axis=1)
        return points[np.argsort(hashes)[: self._max_rejected]]

    def format_notes(self) -> list[str]:
        return [
            f"an argument of `{name}` was outside its domain or NaN at {count:,} of the "
            f"{self._point_count:,} points evaluated, which had zero density"
            for name, count in self._counts.items()
            if count
        ]


def explain_zero_density(recoverer: Recoverer, points: Array, rng: np.random.Generator) -> Failure:
    """Return a failure that names the invalid node and row at the first finite row of `points`."""
    model = recoverer.plan.model
    for point in points[np.isfinite(points).all(axis=1)][:1]:
        locator = ErrorLocator(model.scope, recoverer.draw_latents(point[None], rng))
        try:
            for node in model.random_nodes:
                check_node(node, locator, model.argument_locations[node.name])
        except InputError as error:
            diagnostic = error.diagnostics[0]
            return Failure("zero_density_at_node", detail=f"{diagnostic.message} ({diagnostic.location})")
    return Failure("zero_density")
