"""Decomposition of an expression into weighted terms, or into an affine form in given unknowns."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pgmcli.expr import graph
from pgmcli.expr.analysis.dependence import Access, is_same_access
from pgmcli.expr.graph import Axes, Expr, Operand, count_elements, find_dependents, iota, merge_axes, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import Reduce, Take, reduce_sum, restrict, take

WeightedTerms = dict[Expr, float]


def split_terms(expr: Expr) -> WeightedTerms:
    """Return the additive terms of `expr` with their weights. Fixed sums are not expanded."""
    weights: defaultdict[Expr, float] = defaultdict(float, {expr: 1.0})
    # Consumers precede their arguments, so a shared sum is expanded once, with its total weight.
    heap = [(-expr.serial, expr)]
    terms: WeightedTerms = {}
    while heap:
        node = heapq.heappop(heap)[1]
        summands = _get_summands(node)
        if not summands and weights[node] and node.literal != 0:
            terms[node] = weights[node]
        for summand, weight in summands:
            if summand not in weights:
                heapq.heappush(heap, (-summand.serial, summand))
            weights[summand] += weight * weights[node]
    return {node: terms[node] for node in weights if node in terms}


def _get_summands(node: Expr) -> list[tuple[Expr, float]]:
    if node.is_fixed:
        return []
    if node.op in (ops.add, ops.subtract):
        return [(node.args[0], 1), (node.args[1], 1 if node.op is ops.add else -1)]
    if node.op is ops.negative:
        return [(node.args[0], -1)]
    if node.op is ops.multiply and (weight := node.args[0].literal) and abs(weight) < 1e100:
        return [(node.args[1], weight)]
    return []


def sum_terms(terms: WeightedTerms) -> Expr:
    """Sum `terms`, grouped so that loop-invariant additions can be hoisted."""
    groups: defaultdict[tuple[bool, Axes], list[Expr]] = defaultdict(list)
    for term, weight in terms.items():
        groups[term.is_fixed, term.axes].append(to_expr(weight) * term)
    keys = sorted(groups, key=lambda key: count_elements(key[1]))
    return ops.add_all(ops.add_all(groups[key]) for key in keys)


class AffineTerm(NamedTuple):
    """The elements of `unknown` at fixed `indices`, weighted and then summed over `reduced_axes`."""

    unknown: Expr
    indices: tuple[Expr, ...]  # one for each axis of the unknown
    reduced_axes: Axes = ()

    @classmethod
    def from_unknown(cls, unknown: Expr) -> AffineTerm:
        return cls(unknown, tuple(map(iota, unknown.axes)))

    @property
    def access(self) -> Access:
        return dict(zip(self.unknown.axes, self.indices, strict=True))

    @property
    def elements(self) -> Expr:
        return take(self.unknown, self.access)


@dataclass(frozen=True)
class AffineForm:
    weights: Mapping[AffineTerm, Expr]
    offset: Expr

    def map_coefficients(self, transform: Callable[[Expr], Expr]) -> AffineForm:
        weights = {term: transform(weight) for term, weight in self.weights.items()}
        return AffineForm(weights, transform(self.offset))

    def scale_by(self, factor: Operand) -> AffineForm:
        return self.map_coefficients(lambda value: value if value.literal == 0 else value * factor)

    def add_form(self, form: AffineForm) -> AffineForm:
        return _merge_forms([self, form], lambda a, b: a + b)

    def drop_term(self, term: AffineTerm) -> AffineForm:
        return AffineForm({key: weight for key, weight in self.weights.items() if key != term}, self.offset)

    def get_terms(self, unknown: Expr) -> list[AffineTerm]:
        return [term for term in self.weights if term.unknown is unknown]

    @property
    def expr(self) -> Expr:
        pairs = self.weights.items()
        terms = [reduce_sum(weight * term.elements, term.reduced_axes) for term, weight in pairs]
        return ops.add_all([self.offset, *terms])


def find_affine_form(root: Expr, unknowns: Collection[Expr]) -> AffineForm | None:
    """Return `root` as an affine form in `unknowns`; None if it is nonlinear or has a latent index."""
    dependents = find_dependents([root], unknowns)
    forms: dict[Expr, AffineForm] = {}
    for node in graph.toposort([root], lambda node: node in dependents and node not in unknowns):
        if node in unknowns:
            forms[node] = AffineForm({AffineTerm.from_unknown(node): to_expr(1)}, to_expr(0))
        elif node in dependents:
            form = _propagate_form(node, [forms.get(arg) or AffineForm({}, arg) for arg in node.args])
            if form is None:
                return None
            forms[node] = form
    return _simplify_form(forms.get(root) or AffineForm({}, root))


def _propagate_form(node: Expr, forms: list[AffineForm]) -> AffineForm | None:
    op, args = node.op, node.args
    is_constant = [not form.weights for form in forms]
    summed_axes = {axis for form in forms for term in form.weights for axis in term.reduced_axes}
    if not summed_axes.isdisjoint(node.axes):
        return None
    if op is ops.add or op is ops.subtract:
        return _merge_forms(forms, op)
    if op is ops.negative:
        return forms[0].scale_by(-1)
    if op is ops.multiply and any(is_constant):
        return forms[0].scale_by(args[1]) if is_constant[1] else forms[1].scale_by(args[0])
    if op is ops.divide and is_constant[1]:
        return forms[0].map_coefficients(lambda value: value if value.literal == 0 else value / args[1])
    if op is ops.where and is_constant[0]:
        return _merge_forms(forms[1:], lambda a, b: ops.where(args[0], a, b))
    if isinstance(op, Take) and all(is_constant[1:]):
        return _gather_form(forms[0], op.get_indices(args))
    if isinstance(op, Reduce) and op.kind == "sum" and not op.target_axes:
        return _sum_form(forms[0], op.reduced_axes)
    return None


def _merge_forms(forms: Iterable[AffineForm], combine: Callable[[Expr, Expr], Expr]) -> AffineForm:
    a, b = forms
    zero = to_expr(0)
    weights = {t: combine(a.weights.get(t, zero), b.weights.get(t, zero)) for t in {**a.weights, **b.weights}}
    return AffineForm(weights, combine(a.offset, b.offset))


def _gather_form(form: AffineForm, indices: Access) -> AffineForm | None:
    result = AffineForm({}, restrict(form.offset, indices))
    for term, weight in form.weights.items():
        gathered_term = term._replace(indices=tuple(take(index, indices) for index in term.indices))
        if not all(index.is_fixed for index in gathered_term.indices):
            return None
        result = result.add_form(AffineForm({gathered_term: restrict(weight, indices)}, to_expr(0)))
    return result


def _sum_form(form: AffineForm, axes: Axes) -> AffineForm:
    result = AffineForm({}, reduce_sum(form.offset, axes))
    for term, weight in form.weights.items():
        index_axes = [axis for axis in axes if any(axis in index.axes for index in term.indices)]
        weight_axes = [axis for axis in axes if axis not in index_axes]
        summed_term = term._replace(reduced_axes=merge_axes(term.reduced_axes, index_axes))
        result = result.add_form(AffineForm({summed_term: reduce_sum(weight, weight_axes)}, to_expr(0)))
    return result


def _simplify_form(form: AffineForm) -> AffineForm:
    """Merge the terms of `form` that read the same elements, and drop those of zero weight."""
    weights: dict[AffineTerm, Expr] = {}
    for term, weight in form.weights.items():
        candidates = (t for t in weights if t.unknown is term.unknown and t.reduced_axes == term.reduced_axes)
        matching_term = next((t for t in candidates if is_same_access(t.access, term.access)), None)
        identity_term = AffineTerm.from_unknown(term.unknown)
        if matching_term is None and is_same_access(identity_term.access, term.access):
            matching_term = identity_term._replace(reduced_axes=term.reduced_axes)
        if weight.literal != 0:
            weights[matching_term or term] = weights.get(matching_term or term, to_expr(0)) + weight
    return AffineForm(weights, form.offset)


def compute_affine_moments(expr: Expr, unknown: Expr, mean: Expr, variance: Expr) -> tuple[Expr, Expr] | None:
    """Return the mean and variance of `expr` if it is affine in one element of `unknown`, else None."""
    form = find_affine_form(expr, [unknown])
    if form is None or len(form.weights) != 1:
        return None
    ((term, weight),) = form.weights.items()
    if term.reduced_axes:
        return None
    return form.offset + weight * take(mean, term.access), ops.square(weight) * take(variance, term.access)
