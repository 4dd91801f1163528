"""Evaluates expressions on batches of draws, with NumPy until the work amortises compilation."""

import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, count_elements, find_inputs, get_shape, toposort
from pgmcli.expr.ops.scan import Scan
from pgmcli.native.kernel import Kernel
from pgmcli.rewrite.simplify.strength_reduction import reduce_strength

# Costs are in elementwise operations, of which NumPy executes a few hundred million per second.
DISPATCH_COST = 2_000  # per NumPy call
COMPILE_COST = 100_000  # per compiled operation
BASE_COMPILE_COST = 4_000_000


class BatchEvaluator:
    """Decides when to compile from operation counts, never timings, so results are reproducible."""

    checkpointed = ("_work",)

    def __init__(self, ranges: RangeAnalysis, jobs: int) -> None:
        self.ranges = ranges
        self.jobs = jobs
        self._work: Counter[tuple[int, ...]] = Counter()  # keyed by node sizes, which are serialisable
        self._kernels: dict[tuple[Expr, ...], tuple[Kernel, list[Expr]]] = {}
        self._lock = threading.Lock()

    def __call__(self, exprs: Sequence[Expr], values: Mapping[Expr, Array]) -> list[Array]:
        roots = tuple(dict.fromkeys(expr for expr in exprs if expr.is_variable and expr not in values))
        draw_count = max(map(len, values.values()), default=1)
        with self._lock:
            if roots and roots not in self._kernels and self._should_compile(roots, draw_count):
                inputs = find_inputs(*roots)
                outputs = zip(reduce_strength(roots, self.ranges), (e.axes for e in roots), strict=True)
                self._kernels[roots] = Kernel(inputs, list(outputs), self.jobs), inputs
        if roots not in self._kernels:
            return evaluate(exprs, values)
        kernel, inputs = self._kernels[roots]
        results = unpack_values(kernel(pack_values(inputs, values, draw_count)), roots)
        return evaluate(exprs, {**values, **results})

    def release_workspaces(self) -> None:
        """Free the kernels' workspaces, which can be hundreds of megabytes and are rarely reused."""
        with self._lock:
            for kernel, _ in self._kernels.values():
                kernel.release_workspace()

    def _should_compile(self, exprs: tuple[Expr, ...], draw_count: int) -> bool:
        nodes = find_unfixed_nodes(exprs)
        scan_length = max((node.op.axis.size for node in nodes if isinstance(node.op, Scan)), default=1)
        sizes = len(exprs), *(count_elements(node.axes) for node in nodes)
        for node in nodes:
            if node.args:
                call_count = scan_length if node.carries else 1
                self._work[sizes] += draw_count * count_elements(node.axes) + DISPATCH_COST * call_count
        return self._work[sizes] > BASE_COMPILE_COST + COMPILE_COST * len(nodes)


def find_unfixed_nodes(roots: Sequence[Expr]) -> list[Expr]:
    return [node for node in toposort(roots, lambda node: not node.is_fixed) if not node.is_fixed]


def pack_values(exprs: Sequence[Expr], values: Mapping[Expr, Array], draw_count: int) -> Array:
    """Flatten and concatenate the `values` of `exprs` into an array with one row per draw."""
    arrays = (np.broadcast_to(values[expr], (draw_count, *get_shape(expr.axes))) for expr in exprs)
    blocks = [array.reshape(draw_count, math.prod(array.shape[1:])) for array in arrays]
    return np.concatenate([np.empty((draw_count, 0)), *blocks], axis=1)


def unpack_values(rows: Array, exprs: Sequence[Expr]) -> dict[Expr, Array]:
    """Split `rows` into one array per expression in `exprs`, inverting `pack_values`."""
    values, start = {}, 0
    for expr in exprs:
        end = start + count_elements(expr.axes)
        values[expr], start = rows[:, start:end].reshape(len(rows), *get_shape(expr.axes)), end
    return values
