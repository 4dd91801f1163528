"""Converts plated terms to factor tables over individual elements of discrete variables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce

import numpy as np

from pgmcli import limits
from pgmcli.errors import InputError, format_names
from pgmcli.expr import graph
from pgmcli.expr.analysis.affine import split_terms
from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.graph import Axes, Axis, Expr, count_elements, drop_axes, get_shape, iota, toposort
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.elementwise import Operation
from pgmcli.expr.ops.indexing import CumulativeSum, Reduce, Take, reduce_sum, restrict, select_item
from pgmcli.model.grounding.tables import ElementRead, Grounding, GroundTable, VariableSpan
from pgmcli.model.plates import flatten_index

PlatedTerm = tuple[Expr, Axes]  # an expression, and the axes over which it is summed
StateRanges = Mapping[Expr, tuple[int, int]]
MAX_UNROLLED_TERMS = 64  # elements of a reduction, or terms in the product of two sums
REDUCTION_OPS = {"sum": ops.add, "prod": ops.multiply, "max": ops.maximum}


class FactorTooLargeError(InputError):
    @classmethod
    def from_reads(cls, reads: Sequence[Expr], log2_size: float) -> FactorTooLargeError:
        names = format_names(_list_variable_names(reads))
        message = f"a term that couples elements of {names} exceeds the table size limit"
        if log2_size > (log2_limit := math.log2(limits.MAX_TABLE_ENTRIES)):
            message += f": it needs 2^{round(log2_size, 1):.10g} entries, and the limit is 2^{log2_limit:g}"
        return cls(message, hint="rewrite the term as a sum of terms that each use a few elements")


def ground_terms(
    terms: Iterable[PlatedTerm],
    state_ranges: StateRanges,
    ranges: RangeAnalysis,
    batch_axes: Axes = (),
    unsplit_terms: Iterable[PlatedTerm] = (),
) -> Grounding:
    """Ground one network per index of `batch_axes`, splitting `unsplit_terms` only if necessary."""
    grounder = _Grounder(state_ranges, ranges, batch_axes)
    tables = [table for term in terms for table in grounder.build_tables(*term, should_split=True)]
    tables += [table for term in unsplit_terms for table in grounder.build_tables(*term, should_split=False)]
    return Grounding(grounder.spans, tables)


class _Grounder:
    def __init__(self, state_ranges: StateRanges, ranges: RangeAnalysis, batch_axes: Axes) -> None:
        self.state_ranges, self.ranges, self.batch_axes = state_ranges, ranges, batch_axes
        self.spans: dict[Expr, VariableSpan] = {}
        start = 0
        for variable, (min_state, max_state) in state_ranges.items():
            axes = drop_axes(variable.axes, batch_axes)
            self.spans[variable] = VariableSpan(start, axes, max_state - min_state + 1)
            start += count_elements(axes)
        self._reads_cache: dict[Expr, frozenset[Expr]] = {}
        self._variable_ranks = {variable: index for index, variable in enumerate(state_ranges)}

    def build_tables(self, log_term: Expr, axes: Axes, should_split: bool) -> list[GroundTable]:
        variables = [variable for variable in graph.find_inputs(log_term) if variable in self.state_ranges]
        dependents = graph.find_dependents([log_term], variables)
        reductions = (node.op for node in dependents if isinstance(node.op, Reduce))
        should_split = should_split or any(count_elements(op.reduced_axes) > 8 for op in reductions)
        merged_terms: dict[tuple[frozenset[Expr], Axes], Expr] = {}
        for summand, sum_axes in self._split_sum(log_term, dependents) if should_split else [(log_term, ())]:
            repeat_count = count_elements(axis for axis in sum_axes if axis in axes)
            term = self._unroll_expr(summand * repeat_count)
            key = (
                frozenset(self._find_reads(term)),
                drop_axes(graph.merge_axes(axes, sum_axes), self.batch_axes),
            )
            merged_terms[key] = merged_terms.get(key, graph.to_expr(0)) + term
        return [self._build_table(term, key[1]) for key, term in merged_terms.items() if term.literal != 0]

    def _split_sum(self, root: Expr, dependents: set[Expr]) -> list[PlatedTerm]:
        """Split `root` into additive terms that each read as few elements as possible."""
        if root not in dependents:
            return [(root, ())]
        terms = split_terms(root).items()
        return [(w * x, axes) for term, w in terms for x, axes in self._expand_term(term, dependents)]

    def _expand_term(self, node: Expr, dependents: set[Expr]) -> list[PlatedTerm]:
        op, args = node.op, node.args
        summands: list[PlatedTerm] = [(node, ())]
        if node not in dependents:
            return summands
        split_sum = partial(self._split_sum, dependents=dependents)
        if isinstance(op, Reduce) and op.kind == "sum" and not op.target_axes:
            inner_terms = split_sum(args[0])
            if all(set(op.reduced_axes).isdisjoint(axes) for _, axes in inner_terms):
                return [(term, (*op.reduced_axes, *axes)) for term, axes in inner_terms]
        elif op is ops.where and args[0] not in dependents:
            summands = [(ops.where(args[0], term, 0), axes) for term, axes in split_sum(args[1])]
            summands += [(ops.where(args[0], 0, term), axes) for term, axes in split_sum(args[2])]
        elif op is ops.where and args[2].literal == -math.inf:
            summands = [(ops.mask_log_prob(conjunct, 0), ()) for conjunct in ops.split_conjuncts(args[0])]
            for term, axes in split_sum(args[1]):  # a term may be +inf where the condition is false
                summands.append((term if self.ranges.is_finite(term) else ops.where(args[0], term, 0), axes))
        elif op is ops.divide and args[1] not in dependents:
            summands = [(term / args[1], axes) for term, axes in split_sum(args[0])]
        elif op is ops.multiply and all(self.ranges.is_finite(arg) for arg in args):
            left, right = map(split_sum, args)
            has_two_reductions = any(axes for _, axes in left) and any(axes for _, axes in right)
            if not has_two_reductions and len(left) * len(right) <= MAX_UNROLLED_TERMS:
                summands = [(a * b, (*a_axes, *b_axes)) for a, a_axes in left for b, b_axes in right]
        return summands if all(set(axes).isdisjoint(node.axes) for _, axes in summands) else [(node, ())]

    def _is_read(self, node: Expr) -> bool:
        is_fixed_lookup = isinstance(node.op, Take) and all(index.is_fixed for index in node.args[1:])
        return node in self.state_ranges or (is_fixed_lookup and node.args[0] in self.state_ranges)

    def _is_interior(self, node: Expr) -> bool:
        return node.is_variable and bool(node.args) and not self._is_read(node)

    def _find_reads(self, root: Expr) -> list[Expr]:
        """Return the variable reads in `root`, parents first, with direct reads after indexed reads."""
        cache = self._reads_cache
        for node in toposort([root], lambda n: n.is_variable and n not in cache and not self._is_read(n)):
            if node not in cache:
                arg_reads = (cache[arg] for arg in node.args) if node.is_variable else ()
                cache[node] = frozenset([node]) if self._is_read(node) else frozenset().union(*arg_reads)
        reads = sorted(cache[root], key=lambda read: read.serial)
        return sorted(reads, key=lambda read: (self._variable_ranks[_get_read_variable(read)], not read.args))

    def _unroll_expr(self, root: Expr) -> Expr:
        """Rewrite `root` so that no operation runs along an axis on which its reads vary."""
        rewritten_nodes: dict[Expr, Expr] = {}
        for node in toposort([root], lambda node: node.is_variable and not self._is_read(node)):
            new_node = node.op(*(rewritten_nodes[a] for a in node.args)) if self._is_interior(node) else node
            rewritten_nodes[node] = self._unroll_node(new_node) if self._is_interior(new_node) else new_node
        return rewritten_nodes[root]

    def _unroll_node(self, node: Expr) -> Expr:
        op = node.op
        if isinstance(op, Operation):
            return node
        if isinstance(op, CumulativeSum) and op.axis.size <= MAX_UNROLLED_TERMS and not op.reverse:
            axis, x = op.axis, node.args[0]
            summands = (ops.where(iota(axis) >= i, restrict(x, {axis: i}), 0) for i in range(axis.size))
            return self._unroll_expr(ops.add_all(summands))
        reads = self._find_reads(node.args[0] if isinstance(op, Take) else node)
        op_axes = op.axes if isinstance(op, Take) else op.reduced_axes if isinstance(op, Reduce) else None
        if not reads or (op_axes is not None and all(set(op_axes).isdisjoint(read.axes) for read in reads)):
            return node
        if isinstance(op, Take) and all(index.is_fixed for index in node.args[1:]):
            restricted_expr = restrict(node.args[0], dict(zip(op.axes, node.args[1:], strict=True)))
            if restricted_expr is not node:
                return self._unroll_expr(restricted_expr)
        elif op_axes and count_elements(op_axes) <= MAX_UNROLLED_TERMS:
            elements = (dict(zip(op_axes, index, strict=True)) for index in np.ndindex(get_shape(op_axes)))
            slices = [self._unroll_expr(restrict(node.args[0], element)) for element in elements]
            if isinstance(op, Take):
                return select_item(flatten_index(node.args[1:], get_shape(op_axes), graph.to_expr(0)), slices)
            if isinstance(op, Reduce) and not op.target_axes:
                return reduce(REDUCTION_OPS[op.kind], slices)
        log2_size = sum(self._compute_log2_size(read, op_axes) for read in reads)
        raise FactorTooLargeError.from_reads(reads, log2_size)

    def _compute_log2_size(self, read: Expr, op_axes: Axes | None) -> float:
        """Return log2 of the joint state count of `read` along `op_axes`, or along all axes if None."""
        element_count = count_elements(axis for axis in read.axes if op_axes is None or axis in op_axes)
        return element_count * math.log2(self.spans[_get_read_variable(read)].state_count)

    def _build_table(self, log_term: Expr, axes: Axes) -> GroundTable:
        reads = self._find_reads(log_term)
        if not reads:
            return GroundTable(reduce_sum(log_term, axes))
        element_axes = tuple(axis for axis in axes if any(axis in read.axes for read in reads))
        log_term = reduce_sum(log_term, drop_axes(axes, element_axes))
        spans = [self.spans[_get_read_variable(read)] for read in reads]
        state_axes = tuple(Axis("state", span.state_count, static=span.state_count <= 8) for span in spans)
        outer_axes = (axis for axis in log_term.axes if axis in element_axes or axis in self.batch_axes)
        size = count_elements(state_axes) * count_elements(outer_axes)
        if size > limits.MAX_TABLE_ENTRIES and count_elements(state_axes) > 16:
            raise FactorTooLargeError.from_reads(reads, math.log2(size))
        element_reads, states = [], {}
        for read, span, state_axis in zip(reads, spans, state_axes, strict=True):
            indices = dict(zip(getattr(read.op, "axes", ()), read.args[1:], strict=True))
            element_reads.append(ElementRead(span, tuple(indices.get(a, iota(a)) for a in span.axes)))
            states[read] = iota(state_axis) + self.state_ranges[_get_read_variable(read)][0]
        log_values, names = graph.substitute([log_term], states)[0], _list_variable_names(reads)
        return GroundTable(log_values, tuple(element_reads), element_axes, state_axes, names)


def _get_read_variable(read: Expr) -> Expr:
    return read.args[0] if read.args else read


def _list_variable_names(reads: Sequence[Expr]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(v.op.name for v in graph.find_inputs(*reads) if isinstance(v.op, graph.Input)))
