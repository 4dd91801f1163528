"""Binds a compiled graph to its data, and evaluates it on batches of points."""

import ctypes
import functools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Axis, Expr, count_elements
from pgmcli.expr.ops.elementwise import Operation, Routine, ScalarCall
from pgmcli.expr.ops.indexing import to_index
from pgmcli.native import jit
from pgmcli.native.callbacks import CallbackDispatcher, compute_lane_stride
from pgmcli.native.codegen import IndexSlot, LiteralSlot, Slot, StrideSlot, emit_program
from pgmcli.native.ir_builder import to_bits
from pgmcli.native.legalise import lower_to_primitives
from pgmcli.native.schedule import Buffer, LoopTask, Outputs, Program, schedule_graph
from pgmcli.runtime.resources import CORES_PER_THREAD

KernelSignature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)
MIN_THREAD_NANOSECONDS = 150_000  # a cheaper batch does not justify another thread
CALLBACK_NANOSECONDS = 4_000  # overhead per point, amortised over the lanes of a call
ALIGNMENT = 128  # bytes, enough for the widest vector
MAX_WORKSPACE_BYTES = 2**28  # per thread; above it the kernel reduces its SIMD width


class Kernel:
    """A compiled map from points (the concatenated elements of `inputs`) to the elements of `outputs`.

    A point's result does not depend on its batch, or on `jobs`.
    """

    def __init__(
        self, inputs: Sequence[Expr], outputs: Outputs, jobs: int = 1, width: int | None = None
    ) -> None:
        self.width = width or jit.get_host_width()
        self.jobs = jobs
        roots = lower_to_primitives([node for node, _ in outputs])
        program = schedule_graph(inputs, list(zip(roots, (axes for _, axes in outputs), strict=True)))
        self._offsets, self._vector_count = _allocate_offsets(program)
        while self.width > 1 and 8 * self.width * self._vector_count > MAX_WORKSPACE_BYTES:
            self.width //= 2
        self._callbacks = CallbackDispatcher(program.callbacks, self._offsets, self.width)
        self._grain_size = 1 if program.callbacks else self.width  # callbacks skip padding lanes
        ir_text, slots = emit_program(program, self.width)
        self._module = jit.compile_module(ir_text)
        self.input_size = sum(count_elements(buffer.axes) for buffer in program.inputs)
        self.output_size = sum(count_elements(buffer.axes) for buffer in program.outputs)
        self.cost_ns = 5 + self.input_size + sum(map(_estimate_nanoseconds, program.tasks))
        self._arrays: list[Any] = []  # the table points into these
        self.table = np.array([self._resolve_slot(slot) for slot in slots], dtype=np.int64)
        self._table_address = self.table.ctypes.data
        self._local = threading.local()

    @functools.cached_property
    def address(self) -> int:
        return self._module.get_address("kernel")

    def wait_until_compiled(self) -> None:
        self._module.get_address("kernel")

    @functools.cached_property
    def _function(self) -> Any:
        return KernelSignature(self.address)

    def __call__(self, points: Array) -> Array:
        points = np.ascontiguousarray(points, dtype=float)
        point_count = len(points)
        assert points.shape == (point_count, self.input_size)
        results = np.empty((point_count, self.output_size))
        grain_count = math.ceil(point_count / self._grain_size)
        cost_limit = int(point_count * self.cost_ns / MIN_THREAD_NANOSECONDS)
        thread_count = min(CORES_PER_THREAD.get(self.jobs), self.jobs, grain_count, cost_limit)
        if thread_count < 2:
            self._run_chunk(points, results)
            return results
        chunk_size = math.ceil(grain_count / thread_count) * self._grain_size
        pool = _get_thread_pool(self.jobs - 1)
        chunks = (slice(start, start + chunk_size) for start in range(chunk_size, point_count, chunk_size))
        futures = [pool.submit(self._run_chunk, points[chunk], results[chunk]) for chunk in chunks]
        self._run_chunk(points[:chunk_size], results[:chunk_size])
        for future in futures:
            future.result()
        return results

    def raise_pending_error(self) -> None:
        """Re-raise this thread's callback exception. Direct callers of `address` must call it afterwards."""
        self._callbacks.raise_pending_error()

    def get_workspace(self) -> int:
        """Return the address of this thread's scratch memory, allocating it on first use."""
        if not hasattr(self._local, "address"):
            self._local.work = np.empty(self._vector_count * self.width + ALIGNMENT // 8)
            self._local.address = -(-self._local.work.ctypes.data // ALIGNMENT) * ALIGNMENT
        return self._local.address

    def release_workspace(self) -> None:
        """Free this thread's scratch memory, which invalidates the address from `get_workspace`."""
        vars(self._local).clear()

    def _run_chunk(self, points: Array, results: Array) -> None:
        workspace = self.get_workspace()
        self._function(self._table_address, points.ctypes.data, results.ctypes.data, workspace, len(points))
        self.raise_pending_error()

    def _resolve_slot(self, slot: Slot) -> int:
        if isinstance(slot, str):
            return {"inputs": self.input_size, "outputs": self.output_size}.get(slot, id(self._callbacks))
        if isinstance(slot, LiteralSlot):
            assert slot.node.literal is not None
            return to_bits(slot.node.literal)
        if isinstance(slot, StrideSlot):
            return compute_lane_stride(slot.buffer)
        if isinstance(slot, Axis):
            return slot.size
        if isinstance(slot, Buffer):
            return self._offsets[slot]
        if isinstance(slot, IndexSlot):
            indices = to_index(evaluate_fixed(slot.node), slot.axis)
            self._arrays.append(np.ascontiguousarray(indices, dtype=np.int32))
        else:
            self._arrays.append(np.ascontiguousarray(evaluate_fixed(slot)))
        return self._arrays[-1].ctypes.data


def _allocate_offsets(program: Program) -> tuple[dict[Buffer, int], int]:
    """Return the offset of each buffer of `program` and their total size, in vectors."""
    offsets: dict[Buffer, int] = {}
    total_size = 0
    for buffer in program.buffers:
        padding = count_elements(buffer.axes[1:]) if buffer.is_padded else 0
        offsets[buffer] = total_size + padding
        size = count_elements(buffer.axes) + 2 * padding
        total_size += compute_lane_stride(buffer) if buffer.is_lane_major else size
    return offsets, total_size


def _estimate_nanoseconds(task: LoopTask) -> float:
    op = task.node.op
    native = op.native if isinstance(op, Operation) and task.target is None else None
    cost = 40 if isinstance(native, ScalarCall) else 1.5 if isinstance(native, Routine) else 0.08
    if task.callback:
        cost = CALLBACK_NANOSECONDS + task.callback.op.estimate_cost(task.callback.node)
    return cost * count_elements(task.loop_axes)


@functools.cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "pgm-kernel")
