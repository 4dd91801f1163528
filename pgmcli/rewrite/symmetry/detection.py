"""Detects numerically the label swaps under which a mixture's posterior is invariant."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pgmcli.distributions import Distribution, Mixture, Truncated
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Expr, Mask, broadcast_axes, find_inputs, get_shape, merge_axes
from pgmcli.model import ModelIR
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.rewrite.plan import Plan
from pgmcli.rewrite.simplify.subsample import subsample_factors
from pgmcli.rewrite.step import Evaluator
from pgmcli.rewrite.symmetry import permutations
from pgmcli.rewrite.symmetry.permutations import Move, PointValues, Swap, apply_swap

MAX_LABELS = 12
MAX_CANDIDATES = 4096
MAX_JOINT_STATES = 256  # of the discrete parents of a node
BATCH_ELEMENTS = 1 << 18
TERM_TOLERANCE, SUM_TOLERANCE = 1e-11, 1e-9  # both relative
BOUNDARY_MARGIN = 1e-3  # distance from 0 and 1, so that 1 - x keeps its precision


def has_components(model: ModelIR) -> bool:
    has_mixture = any(_unwrap_mixture(node.dist) for node in model.random_nodes)
    return has_mixture or any(node.dist.is_discrete for node in model.latent_nodes)


class SymmetryDetector:
    """Finds symmetries of the sampled nodes' density, after elimination and without Jacobians."""

    def __init__(self, plan: Plan, evaluator: Evaluator) -> None:
        self.model, self.evaluator = plan.model, evaluator
        self.sampled_nodes = dict(plan.graph.latents)
        self.factors = list(plan.graph.factors)
        self.subsampled_factors = subsample_factors(self.factors, list(self.sampled_nodes)) or self.factors
        self.unit_variables: list[Expr] = []
        groups = defaultdict(list)
        for variable, node in self.sampled_nodes.items():
            if not (node.is_observed or node.ordered_axis or node.dist.event_axes):
                support = plan.graph.ranges(variable)
                groups[variable.axes, type(node.dist), support].append(variable)
                if support and np.allclose(support, (0, 1), rtol=0, atol=1e-12):
                    self.unit_variables.append(variable)
        self.similar_groups = [group for group in groups.values() if len(group) > 1]
        nodes = self.sampled_nodes.values()
        plates = dict.fromkeys(plate for node in nodes if not node.is_observed for plate in node.plates)
        ordered_axes = {node.ordered_axis for node in nodes}
        unordered_plates = (plate for plate in plates if plate.axis not in ordered_axes)
        self.plates = [plate for plate in unordered_plates if 2 <= plate.size <= MAX_LABELS]

    @property
    def has_candidates(self) -> bool:
        return bool(self.unit_variables or self.similar_groups or self.plates)

    def select_valid_points(self, values: PointValues) -> list[PointValues]:
        """Split the batch `values` into single points, and return those with finite log density."""
        values = dict(values)
        for variable in self.unit_variables:
            if not self.sampled_nodes[variable].dist.is_discrete:
                values[variable] = np.clip(values[variable], BOUNDARY_MARGIN, 1 - BOUNDARY_MARGIN)
        point_count = max(map(len, values.values()))
        points = [{variable: x[i, None] for variable, x in values.items()} for i in range(point_count)]
        return list(itertools.compress(points, np.isfinite(self._compute_log_densities(points))))

    def find_swaps(self, points: Sequence[PointValues]) -> list[Swap]:
        """Return the minimal swaps that preserve the subsampled density at `points`."""
        moves = self._propose_moves(points[0], points[-1])
        candidates = list(itertools.islice(permutations.enumerate_swaps(moves), MAX_CANDIDATES))
        candidates = self._filter_invariant_swaps(self.subsampled_factors, candidates, points)
        return [swap for swap in candidates if not any(set(subset) < set(swap) for subset in candidates)]

    def confirm_swaps(self, swaps: Sequence[Swap], points: Sequence[PointValues]) -> list[Swap]:
        """Return the `swaps` that preserve the full-data density at `points`."""
        return self._filter_invariant_swaps(self.factors, swaps, points)

    def is_label_switch(self, swap: Swap, latent_values: PointValues) -> bool:
        """Return whether `swap` permutes the components of some node in every row, at `latent_values`.

        Other symmetries, such as that of two groups with identical data, must remain in the posterior.
        """
        for node in self.model.random_nodes:
            if mixture := _unwrap_mixture(node.dist):
                log_densities = [component.log_density(node.expr) for component in mixture.components]
            else:
                log_densities = [node.build_log_term()]
            parents = [variable for variable in find_inputs(*log_densities) if variable is not node.variable]
            states = self.model.scope.enumerate_assignments(parents, MAX_JOINT_STATES)
            if len(log_densities) * len(states) > 1:
                terms = self._evaluate_components(log_densities, states, latent_values)
                swapped_values = apply_swap(swap, latent_values)
                swapped_terms = self._evaluate_components(log_densities, states, swapped_values)
                is_permutation = _are_close(np.sort(terms, axis=0), np.sort(swapped_terms, axis=0)).all()
                if is_permutation and not _are_close(terms, swapped_terms).all():
                    return True
        return False

    def _evaluate_components(
        self, log_densities: Sequence[Expr], states: Sequence[dict[Expr, Expr]], values: PointValues
    ) -> Array:
        """Evaluate `log_densities` at each of `states`, with shape `[component and state, *elements]`."""
        axes = merge_axes(*(log_density.axes for log_density in log_densities))
        factors = [Factor(log_density, axes) for log_density in log_densities]
        factors = subsample_factors(factors, list(self.sampled_nodes)) or factors
        bindings = {key: np.broadcast_to(x, (len(states), *x.shape[1:])) for key, x in values.items()}
        for variable in states[0]:
            state_values = np.array([evaluate_fixed(state[variable]) for state in states])
            bindings[variable] = broadcast_axes(state_values, (), variable.axes)
        return np.concatenate(self._evaluate_factors(factors, bindings))

    def _propose_moves(self, point: PointValues, second_point: PointValues) -> list[Move]:
        """Return candidate moves. At a fixed point, perturbing either swapped value gives equal density."""
        fixed_point, perturbation = self._symmetrise_point(point), self._symmetrise_point(second_point)
        moves: list[Move] = []
        for plate in self.plates:
            perturbed_points = [dict(fixed_point) for _ in range(plate.size)]
            for variable, node in self.sampled_nodes.items():
                if plate.axis in variable.axes and not node.dist.event_axes:
                    for candidate, one_hot in zip(perturbed_points, np.eye(plate.size), strict=True):
                        mask = broadcast_axes(one_hot[None], (plate.axis,), variable.axes)
                        candidate[variable] = np.where(mask, perturbation[variable], fixed_point[variable])
            for labels in self._group_by_density(perturbed_points):
                moves += permutations.list_transpositions(plate, labels, self.sampled_nodes)
        for group in self.similar_groups:
            perturbed_points = [fixed_point | {variable: perturbation[variable]} for variable in group]
            for indices in self._group_by_density(perturbed_points):
                pairs = itertools.combinations(indices, 2)
                moves += [permutations.NodeExchange(group[i], group[j]) for i, j in pairs]
        return [*moves, *map(permutations.Complement, self.unit_variables)]

    def _symmetrise_point(self, point: PointValues) -> dict[Expr, Array]:
        """Average `point` into a fixed point of every candidate move."""
        fixed_point = {}
        for variable, x in point.items():
            plate_axes = [plate.axis for plate in self.plates if plate.axis in variable.axes]
            dimensions = tuple(1 + variable.axes.index(axis) for axis in plate_axes)
            mean = 0.5 if variable in self.unit_variables else x.mean(dimensions, keepdims=True)
            fixed_point[variable] = np.broadcast_to(mean, x.shape)
        for group in self.similar_groups:
            fixed_point |= dict.fromkeys(group, fixed_point[group[0]])
        return fixed_point

    def _group_by_density(self, points: Sequence[PointValues]) -> list[list[int]]:
        """Return the indices of `points`, grouped by equal log density."""
        if any(node.dist.is_discrete for node in self.sampled_nodes.values()):  # no fixed point exists
            return [list(range(len(points)))]
        log_densities = self._compute_log_densities(points)
        equal_mask = _are_close(log_densities[:, None], log_densities)
        return [np.flatnonzero(row).tolist() for row in np.unique(equal_mask, axis=0)[::-1]]

    def _filter_invariant_swaps(
        self, factors: Sequence[Factor], swaps: Sequence[Swap], points: Sequence[PointValues]
    ) -> list[Swap]:
        for point in points:
            if swaps:
                (original_terms,) = self._evaluate_terms(factors, [point])
                batches = self._evaluate_terms(factors, (apply_swap(swap, point) for swap in swaps))
                invariant_mask = np.concatenate([_has_equal_sum(original_terms, terms) for terms in batches])
                swaps = list(itertools.compress(swaps, invariant_mask))
        return list(swaps)

    def _compute_log_densities(self, points: Iterable[PointValues]) -> Array:
        batches = self._evaluate_terms(self.subsampled_factors, points)
        return np.concatenate([terms.sum(axis=1) for terms in batches])

    def _evaluate_factors(self, factors: Sequence[Factor], values: PointValues) -> list[Array]:
        arrays = self.evaluator([factor.log_density for factor in factors], values)
        results = zip(arrays, factors, strict=True)
        return [broadcast_axes(array, factor.log_density.axes, factor.axes) for array, factor in results]

    def _evaluate_terms(self, factors: Sequence[Factor], points: Iterable[PointValues]) -> Iterator[Array]:
        """Yield the terms of `factors` at `points` in batches of shape `[point, term]`."""
        shapes = [get_shape(factor.axes) for factor in factors]
        batch_size = max(1, BATCH_ELEMENTS // sum(map(math.prod, shapes)))
        for batch in itertools.batched(points, batch_size, strict=False):
            values = {key: np.concatenate([point[key] for point in batch]) for key in self.sampled_nodes}
            pairs = zip(self._evaluate_factors(factors, values), shapes, strict=True)
            arrays = (np.broadcast_to(terms, (len(batch), *shape)) for terms, shape in pairs)
            yield np.hstack([terms.reshape(len(batch), -1) for terms in arrays])


def _has_equal_sum(original_terms: Array, swapped_terms: Array) -> Mask:
    """Compare the sums of the changed terms only, so that large terms cannot mask a small change."""
    differences = swapped_terms - original_terms
    changed_mask = ~(np.abs(differences) <= TERM_TOLERANCE * np.abs(original_terms))
    tolerance = SUM_TOLERANCE * (1 + (np.abs(original_terms) * changed_mask).sum(axis=1))
    return np.abs(np.where(changed_mask, differences, 0).sum(axis=1)) <= tolerance


def _are_close(a: Array, b: Array) -> Mask:
    return np.isclose(a, b, rtol=SUM_TOLERANCE, atol=SUM_TOLERANCE, equal_nan=True)


def _unwrap_mixture(dist: Distribution) -> Mixture | None:
    while isinstance(dist, Truncated):
        dist = dist.base
    return dist if isinstance(dist, Mixture) else None
