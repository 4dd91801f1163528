"""Expresses a plan's objective as an L1 problem in the inner variables, given a few outer variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.analysis.affine import AffineForm, find_affine_form
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Array, Axes, Expr, broadcast_axes, count_elements
from pgmcli.expr.ops.dct import CosineTransform
from pgmcli.optimise.l1.loss import match_cosine_transform
from pgmcli.optimise.least_squares.design import CooEntries, compute_slices, find_entries
from pgmcli.optimise.nonsmooth import split_l1_terms
from pgmcli.optimise.result import BoolArray
from pgmcli.rewrite import Plan
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.target.evaluator import unpack_values

MAX_OUTER_SIZE = 20


@dataclass(frozen=True)
class L1Solution:
    point: Array
    multipliers: Array  # per L1 term: the sign of its residual, or in [-1, 1] if that is zero
    converged: bool


@dataclass(frozen=True)
class L1Penalty:
    """The sum of |matrix @ x + offset|."""

    entries: CooEntries
    offset: Array
    size: int

    @cached_property
    def matrix(self) -> Any:
        from scipy.sparse import csr_array

        rows, columns, weights = self.entries
        matrix = csr_array((weights, (rows, columns)), shape=(len(self.offset), self.size))
        matrix.eliminate_zeros()
        return matrix

    def __call__(self, x: Array) -> Array:
        rows, columns, weights = self.entries
        return np.bincount(rows, weights * x[columns], len(self.offset)) + self.offset

    @cached_property
    def is_separable(self) -> bool:
        """Whether each L1 term depends on one coordinate, and no two terms share a coordinate."""
        return all(np.bincount(indices).max(initial=0) <= 1 for indices in self.entries[:2])

    @cached_property
    def coordinate_terms(self) -> tuple[Array, Array]:
        """The weight and breakpoint of each coordinate's L1 term, for a separable penalty."""
        rows, columns, weights = self.entries
        weight, centre = np.zeros((2, self.size))
        weight[columns], centre[columns] = abs(weights), 0.0 - self.offset[rows] / weights
        return weight, centre

    def compute_multipliers(self, gradient: Array) -> Array:
        """Return the multipliers of a separable penalty that best cancel `gradient`."""
        rows, columns, weights = self.entries
        multipliers = np.sign(self.offset)
        multipliers[rows] = np.clip(-gradient[columns] / weights, -1, 1)
        return multipliers

    def snap_to_breakpoints(self, x: Array, active_mask: BoolArray) -> Array:
        """Return `x` with exactly zero residuals in the single-coordinate terms of `active_mask`."""
        rows, columns, weights = self.entries
        mask = (active_mask & (np.bincount(rows, minlength=len(active_mask)) == 1))[rows]
        x = x.copy()
        x[columns[mask]] = 0.0 - self.offset[rows[mask]] / weights[mask]
        return x


@dataclass(frozen=True)
class L1Problem:
    smooth_terms: Sequence[Factor]
    l1_terms: Sequence[Factor]
    forms: Sequence[tuple[AffineForm, Axes]]  # the L1 residuals, as affine forms in `inner`
    inner: Sequence[Expr]
    outer: Sequence[Expr]  # variables that are bounded, or that scale an L1 term
    transforms: Mapping[Expr, CosineTransform]  # variables that are replaced by their cosine transform

    def build_penalty(self, outer: Array) -> L1Penalty:
        """Return the L1 terms when the outer coordinates equal `outer`."""
        values, slices = unpack_values(outer[None], self.outer), compute_slices(self.inner)

        def evaluate_array(node: Expr, axes: Axes) -> Array:
            return broadcast_axes(evaluate([node], values)[0], node.axes, axes)[0]

        entries, row_offset = [], 0
        for form, axes in self.forms:
            for term, weight in form.weights.items():
                weights = evaluate_array(weight, (*axes, *term.reduced_axes))
                rows, columns, weights = find_entries(term, axes, weights, slices[term.unknown])
                entries.append((row_offset + rows, columns, weights))
            row_offset += count_elements(axes)
        rows, columns, weights = map(np.concatenate, zip(*entries, strict=True))
        offset = np.concatenate([evaluate_array(form.offset, axes).ravel() for form, axes in self.forms])
        return L1Penalty((rows, columns, weights), offset, slices[self.inner[-1]].stop)


def build_problem(plan: Plan) -> L1Problem | None:
    smooth_terms, l1_terms = split_l1_terms(plan)
    transforms = {}
    for node in graph.toposort([term.log_density for term in l1_terms], lambda node: node.is_variable):
        if op := match_cosine_transform(node, plan.free_variables):
            transforms[node.args[0]] = op
    inverses = {free: op.inverse_op(free) for free, op in transforms.items()}

    def transform_term(term: Factor) -> Factor:
        return Factor(graph.substitute([term.log_density], inverses)[0], graph.merge_axes(term.axes))

    smooth_terms, l1_terms = [*map(transform_term, smooth_terms)], [*map(transform_term, l1_terms)]
    inner: list[Expr] = []
    for block in sorted(plan.sampled_nodes, key=lambda block: -count_elements(block.free_variable.axes)):
        is_unbounded = not evaluate_fixed(block.transformed_mask).any()
        unknowns = [*inner, block.free_variable]
        if is_unbounded and all(find_affine_form(term.log_density, unknowns) for term in l1_terms):
            inner = unknowns
    outer = [free for free in plan.free_variables if free not in inner]
    matches = [(find_affine_form(term.log_density, inner), term.axes) for term in l1_terms]
    forms = [(form, axes) for form, axes in matches if form and form.weights]
    outer_size = sum(count_elements(free.axes) for free in outer)
    if not forms or len(forms) < len(l1_terms) or outer_size > MAX_OUTER_SIZE:
        return None
    return L1Problem(smooth_terms, l1_terms, forms, inner, outer, transforms)
