"""Finds a scan order along an axis in which accesses to earlier elements have constant lags."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgmcli.expr.analysis.dependence import Access
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Axis, Expr, iota, make_data
from pgmcli.expr.ops.indexing import restrict, take


@dataclass(frozen=True)
class ScanOrder:
    """A row order that makes interleaved chains contiguous. Negative indices are in untaken branches."""

    axis: Axis
    order: NDArray[np.intp]
    row_of_step: Expr
    step_of_row: Expr

    def compute_lag(self, access: Access) -> int | None:
        if all(index is iota(axis) for axis, index in access.items()):
            return 0
        backward_access = _match_backward_access(access)
        if backward_access is None or backward_access[0] is not self.axis:
            return None
        source_rows = backward_access[1][self.order]
        lags = np.unique((np.arange(self.axis.size) - np.argsort(self.order)[source_rows])[source_rows >= 0])
        return int(lags[0]) if len(lags) == 1 and lags[0] > 0 else 1 if not len(lags) else None

    def order_by_step(self, expr: Expr) -> Expr:
        return restrict(expr, {self.axis: self.row_of_step})

    def order_by_row(self, expr: Expr) -> Expr:
        return take(expr, {self.axis: self.step_of_row})


def find_scan_order(accesses: Iterable[Access]) -> ScanOrder | None:
    """Return a scan order, or None if none of `accesses` reads only earlier elements."""
    backward_accesses = list(filter(None, map(_match_backward_access, accesses)))
    if not backward_accesses:
        return None
    axis = backward_accesses[0][0]
    rows = np.arange(axis.size)
    sources = [source_rows for access_axis, source_rows in backward_accesses if access_axis is axis]
    if all(len(np.unique((rows - source_rows)[source_rows >= 0])) <= 1 for source_rows in sources):
        return ScanOrder(axis, rows, iota(axis), iota(axis))  # the lags are already constant
    predecessors = np.max(sources, axis=0)
    chain_heads = np.where(predecessors >= 0, predecessors, rows)
    while not np.array_equal(chain_heads, ancestors := chain_heads[chain_heads]):
        chain_heads = ancestors
    order = np.argsort(chain_heads, kind="stable")
    return ScanOrder(axis, order, make_data(order, [axis]), make_data(np.argsort(order), [axis]))


def _match_backward_access(access: Access) -> tuple[Axis, NDArray[np.intp]] | None:
    shifted_indices = [(axis, index) for axis, index in access.items() if index is not iota(axis)]
    if len(shifted_indices) != 1:
        return None
    ((axis, index),) = shifted_indices
    if not index.is_fixed or index.axes != (axis,):
        return None
    source_rows = np.maximum(evaluate_fixed(index), -1).astype(np.intp)
    return (axis, source_rows) if (source_rows < np.arange(axis.size)).all() else None
