"""Generates LLVM IR for a scheduled graph. Each SIMD lane holds one point, so data are broadcast.

The kernel is `kernel(table, points, results, work, count)`. `table` holds everything that depends on the
data: sizes, literals, the addresses of arrays, and the offsets of buffers in `work`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pgmcli.expr.graph import Axes, Axis, Expr, Iota
from pgmcli.expr.ops.arithmetic import add, maximum, multiply
from pgmcli.expr.ops.elementwise import Instructions, Operation, Routine, ScalarCall
from pgmcli.expr.ops.indexing import LOG_SUMS, Reduce, Take, to_index
from pgmcli.native import callbacks
from pgmcli.native.ir_builder import IRBuilder, splat
from pgmcli.native.schedule import Buffer, Callback, Loop, LoopTask, Program
from pgmcli.native.vector_math import routines, scalar_calls

MAX_UNROLLED_TASKS = 96  # summed over all iterations of an unrolled loop
INLINED_LITERALS = (0, 0.5, 1, 2, math.inf)  # magnitudes that are inlined, since LLVM can fold them
REDUCTION_IDENTITIES = {"sum": 0.0, "sum_log": 0.0, "sum_log1p": 0.0, "prod": 1.0, "max": -math.inf}
REDUCTION_OPS = {"sum": add, "prod": multiply, "max": maximum}
# The empty product and its safe range. For `log1p` the product minus 1 is stored, to preserve tiny terms.
PRODUCT_REDUCTIONS = {"sum_log": (1.0, 2.0**-1000, 2.0**1000), "sum_log1p": (0.0, -0.5, 2.0**1000)}


@dataclass(frozen=True)
class IndexSlot:
    """A table slot for the constant `node`, converted to integer indices along `axis`."""

    node: Expr
    axis: Axis


@dataclass(frozen=True)
class StrideSlot:
    """A table slot for the stride between the lanes of a lane-major `buffer`."""

    buffer: Buffer


@dataclass(frozen=True)
class LiteralSlot:
    """A table slot for a literal, so that changing a prior or a constant needs no recompilation."""

    node: Expr


Slot = Axis | Expr | LiteralSlot | IndexSlot | Buffer | StrideSlot | Literal["inputs", "outputs", "callbacks"]
LaneIndex = str | list[str]  # uniform across lanes, or one per lane


def emit_program(program: Program, width: int) -> tuple[str, list[Slot]]:
    """Return the IR text of `program` at SIMD `width`, and the slots of its table in order."""
    emitter = _KernelEmitter(width)
    return emitter.emit_module(program), list(emitter.slots)


class _KernelEmitter:
    def __init__(self, width: int) -> None:
        self.width = width
        self.vector_type = f"<{width} x double>"
        self.mask_type = f"<{width} x i1>"
        self.builder = IRBuilder()
        self.slots: dict[Slot, int] = {}
        self.slot_values: dict[Slot, str] = {}
        self.registers: dict[LoopTask, str] = {}
        self.allocas: dict[Buffer | LoopTask, str] = {}  # stack slots, which LLVM promotes to registers
        self.loop_indices: dict[Axis, str] = {}
        self.routines: dict[str, None] = {}
        self.helpers: dict[str, str] = {}
        self.io_buffers: set[Buffer] = set()
        self.callbacks: list[Callback] = []
        self.lane_indices: list[str] = []  # into lane-major buffers; padding lanes share the last index

    def emit_module(self, program: Program) -> str:
        builder, width = self.builder, self.width
        self.io_buffers = {*program.inputs, *program.outputs}
        self.callbacks = program.callbacks
        with builder.emit_loop("%count", width) as first_row:
            last_row = builder.emit_value("sub i64 %count, 1")
            # Padding lanes repeat the last point, so they need no mask.
            rows = [self._emit_min(builder.emit_add(first_row, str(lane)), last_row) for lane in range(width)]
            if self.callbacks:
                self.lane_indices = [builder.emit_value(f"sub i64 {row}, {first_row}") for row in rows]
            self._emit_transpose("%points", "inputs", rows, "0")
            self._emit_block(program.body)
            self._emit_transpose("%results", "outputs", rows, self._load_slot("inputs"))
        pointers = "ptr noalias %table, ptr noalias %points, ptr noalias %results, ptr noalias %work"
        kernel = f"define void @kernel({pointers}, i64 %count) nounwind {{\n{builder.to_text()}\nret void\n}}"
        return "\n".join([routines.define_routines(self.routines, width), *self.helpers.values(), kernel])

    def _emit_transpose(self, base: str, columns: Slot, rows: list[str], work_offset: str) -> None:
        builder, column_count = self.builder, self._load_slot(columns)
        row_offsets = [builder.emit_multiply(row, column_count) for row in rows]
        with builder.emit_loop(column_count) as column:
            addresses = [builder.emit_gep("double", base, builder.emit_add(x, column)) for x in row_offsets]
            vector = builder.emit_gep(self.vector_type, "%work", builder.emit_add(work_offset, column))
            if columns == "inputs":
                self._store_vector(self._gather_lanes(addresses), vector)
            else:
                self._scatter_lanes(self._load_vector(vector), addresses)

    def _emit_block(self, body: Sequence[LoopTask | Loop]) -> None:
        for item in body:
            if isinstance(item, Loop):
                self._emit_loop(item)
            elif item.callback:
                self._emit_callback(item.callback)
            elif item.target:
                self._emit_copy(item, item.target)
            elif item.reduction:
                self._emit_reduction(item, item.reduction)
            else:
                op = item.node.op
                value = self._emit_gather(item, op) if isinstance(op, Take) else self._emit_operation(item)
                self.registers[item] = value
                if item.buffer:
                    self._store_vector(value, self._emit_address(item.buffer, self.loop_indices))

    def _emit_loop(self, loop: Loop) -> None:
        builder, axis = self.builder, loop.axis
        kinds = {task: task.reduction.kind for task in loop.accumulators if task.reduction}
        products = [(task, kind) for task, kind in kinds.items() if kind in PRODUCT_REDUCTIONS]
        for task in loop.accumulators:
            self._reset_accumulator(task)
        for task, kind in products:
            self._store_vector(splat(PRODUCT_REDUCTIONS[kind][0]), self._get_alloca(task))
        is_innermost = all(isinstance(item, LoopTask) and not _has_call(item) for item in loop.body)
        if axis.static and is_innermost and axis.size * len(loop.body) <= MAX_UNROLLED_TASKS:
            for index in range(axis.size)[:: -1 if loop.reverse else 1]:
                self.loop_indices[axis] = str(index)
                self._emit_block(loop.body)
        else:
            with builder.emit_loop(self._emit_size(axis)) as iteration:
                if loop.reverse:
                    iteration = builder.emit_value(f"sub i64 {self._emit_last_index(axis)}, {iteration}")
                self.loop_indices[axis] = iteration
                self._emit_block(loop.body)
        self.loop_indices.pop(axis, None)
        for task, kind in products:
            assert task.buffer
            product = self._load_vector(self.allocas[task])
            log_product = self._emit_routine_call(LOG_SUMS[kind].name, product, is_cold=True)
            self._update_in_place(add, self._emit_address(task.buffer, {}), log_product)

    def _reset_accumulator(self, task: LoopTask) -> None:
        assert task.buffer and task.reduction
        identity = splat(REDUCTION_IDENTITIES[task.reduction.kind])
        base = self._emit_base_address(task.buffer)
        if not task.buffer.axes:
            return self._store_vector(identity, base)
        element_count = "1"
        for axis in task.buffer.axes:
            element_count = self.builder.emit_multiply(element_count, self._emit_size(axis))
        with self.builder.emit_loop(element_count) as index:
            return self._store_vector(identity, self.builder.emit_gep(self.vector_type, base, index))

    def _emit_copy(self, task: LoopTask, target: Buffer) -> None:
        loop_indices = dict(self.loop_indices)
        if target.is_padded:
            axis = target.axes[0]
            initial_index = self._emit_last_index(axis) if task.step_offset > 0 else "0"
            if axis in loop_indices:
                loop_indices[axis] = self.builder.emit_add(loop_indices[axis], str(task.step_offset))
            loop_indices.setdefault(axis, initial_index)
        value = self._read_operand(task.inputs[0], task)
        if target.is_lane_major:
            self._scatter_lanes(value, self._emit_lane_addresses(target, loop_indices))
        else:
            self._store_vector(value, self._emit_address(target, loop_indices))

    def _emit_callback(self, callback: Callback) -> None:
        self.helpers["callback"] = callbacks.define_callback()
        function, index = self._load_slot("callbacks", "ptr"), self.callbacks.index(callback)
        lane_count = self.builder.emit_add(self.lane_indices[-1], "1")
        arguments = f"ptr {function}, i64 {index}, ptr %work, i64 {lane_count}"
        self.builder.emit_line(f"call void @pgm.callback({arguments})")

    def _emit_operation(self, task: LoopTask) -> str:
        op, args = task.node.op, [self._read_operand(source, task) for source in task.inputs]
        assert isinstance(op, Operation)
        if isinstance(op.native, Routine):
            return self._emit_routine_call(op.native.name, args[0], is_cold=not task.scope)
        if isinstance(op.native, ScalarCall):
            name, ir_text = scalar_calls.define_wrapper(op.native, len(args), self.width)
            self.helpers[name] = ir_text
            return self._emit_call(name, *args)
        return self._emit_instructions(op, *args)

    def _emit_instructions(self, op: Operation, *args: str) -> str:
        assert isinstance(op.native, Instructions)
        result = self.builder.generate_name()
        types = {"v": self.vector_type, "b": self.mask_type, "s": f"v{self.width}f64"}
        ir_text = op.native.text.format(*args, r=result, one=splat(1), **types)
        self.builder.lines += ir_text.split(";")
        return result

    def _emit_routine_call(self, name: str, argument: str, is_cold: bool) -> str:
        self.routines[name] = None
        return self._emit_call(f"pgm.{name}{'.cold' * is_cold}", argument)

    def _emit_call(self, function: str, *args: str) -> str:
        arguments = ", ".join(f"{self.vector_type} {arg}" for arg in args)
        return self.builder.emit_value(f"call {self.vector_type} @{function}({arguments})")

    def _emit_min(self, a: str, b: str) -> str:
        return self.builder.emit_value(f"call i64 @llvm.smin.i64(i64 {a}, i64 {b})")

    def _emit_gather(self, task: LoopTask, op: Take) -> str:
        source, indices = task.inputs[0], self._emit_indices(task, op.axes)
        if all(isinstance(index, str) for index in indices.values()):
            return self._load_operand(source, {**self.loop_indices, **indices})  # type: ignore[dict-item]
        addresses = [self._emit_lane_address(source, indices, lane) for lane in range(self.width)]
        return self._gather_lanes(addresses)

    def _emit_reduction(self, task: LoopTask, op: Reduce) -> None:
        assert task.buffer and task.scope is not None
        if task.shared_depth == len(task.scope):  # a single term, so no loop resets the accumulator
            self._reset_accumulator(task)
        term, indices = self._read_operand(task.inputs[0], task), self._emit_indices(task, op.target_axes)
        if any(isinstance(index, list) for index in indices.values()):
            for lane in range(self.width):
                address = self._emit_lane_address(task, indices, lane)
                lane_term = self.builder.emit_value(f"extractelement {self.vector_type} {term}, i64 {lane}")
                old_sum = self.builder.emit_value(f"load double, ptr {address}")
                new_sum = self.builder.emit_value(f"fadd double {old_sum}, {lane_term}")
                self.builder.emit_line(f"store double {new_sum}, ptr {address}")
            return
        address = self._emit_address(task.buffer, {**self.loop_indices, **indices})  # type: ignore[dict-item]
        if op.kind in PRODUCT_REDUCTIONS:
            self._accumulate_product(task, op.kind, address, term)
        else:
            self._update_in_place(REDUCTION_OPS[op.kind], address, term)

    def _accumulate_product(self, task: LoopTask, kind: str, sum_address: str, factor: str) -> None:
        """Multiply a running product by `factor`; flush its log to `sum_address` outside the safe range."""
        builder, vector_type, mask_type = self.builder, self.vector_type, self.mask_type
        (identity, min_product, max_product), name = PRODUCT_REDUCTIONS[kind], LOG_SUMS[kind].name
        old_product = self._load_vector(self.allocas[task])
        if kind == "sum_log":
            new_product = self._emit_instructions(multiply, old_product, factor)
        else:
            one_plus_factor = self._emit_instructions(add, factor, splat(1))
            scaled_product = self._emit_instructions(multiply, old_product, one_plus_factor)
            new_product = self._emit_instructions(add, scaled_product, factor)
        self._store_vector(new_product, self.allocas[task])
        underflow_mask = builder.emit_value(f"fcmp ult {vector_type} {new_product}, {splat(min_product)}")
        overflow_mask = builder.emit_value(f"fcmp ugt {vector_type} {new_product}, {splat(max_product)}")
        flush_mask = builder.emit_value(f"or {mask_type} {underflow_mask}, {overflow_mask}")
        with builder.emit_unlikely_branch(flush_mask, self.width):
            logs = [self._emit_routine_call(name, x, is_cold=True) for x in (old_product, factor)]
            log_product = self._emit_instructions(add, *logs)
            select = f"select {mask_type} {flush_mask}, {vector_type}"
            flushed_log = builder.emit_value(f"{select} {log_product}, {vector_type} zeroinitializer")
            self._update_in_place(add, sum_address, flushed_log)
            reset_product = builder.emit_value(f"{select} {splat(identity)}, {vector_type} {new_product}")
            self._store_vector(reset_product, self.allocas[task])

    def _emit_indices(self, task: LoopTask, axes: Axes) -> dict[Axis, LaneIndex]:
        pairs = zip(axes, task.inputs[1:], strict=True)
        return {axis: self._emit_index(source, axis, task) for axis, source in pairs}

    def _emit_index(self, source: LoopTask | Expr, axis: Axis, consumer: LoopTask) -> LaneIndex:
        builder = self.builder
        if isinstance(source, LoopTask):
            int_type, suffix = f"<{self.width} x i32>", f"v{self.width}i32.v{self.width}f64"
            operand = f"{self.vector_type} {self._read_operand(source, consumer)}"
            vector = builder.emit_value(f"call {int_type} @llvm.fptosi.sat.{suffix}({operand})")
            extract = f"extractelement {int_type} {vector}"
            lanes = (builder.emit_value(f"{extract}, i64 {lane}") for lane in range(self.width))
            indices = [builder.emit_value(f"sext i32 {lane} to i64") for lane in lanes]
            indices = [self._emit_min(index, self._emit_last_index(axis)) for index in indices]
            return [builder.emit_value(f"call i64 @llvm.smax.i64(i64 {index}, i64 0)") for index in indices]
        if isinstance(source.op, Iota) and source.op.axis.size <= axis.size:
            return self.loop_indices[source.op.axis]
        if source.literal is not None and axis.static:
            return str(int(to_index(np.array(source.literal), axis)))
        base = self._load_slot(IndexSlot(source, axis), "ptr")
        address = builder.emit_gep("i32", base, self._emit_offset(source.axes, self.loop_indices))
        index = builder.emit_value(f"load i32, ptr {address}, !invariant.load !{{}}")
        return builder.emit_value(f"sext i32 {index} to i64")

    def _read_operand(self, source: LoopTask | Expr, consumer: LoopTask) -> str:
        if isinstance(source, LoopTask) and source.inputs and not source.reduction:
            assert source.scope is not None and consumer.scope is not None
            if consumer.scope[: len(source.scope)] == source.scope:
                return self.registers[source]
        return self._load_operand(source, self.loop_indices)

    def _load_operand(self, source: LoopTask | Expr, loop_indices: Mapping[Axis, str]) -> str:
        if isinstance(source, LoopTask):
            assert source.buffer
            if source.buffer.is_lane_major:
                return self._gather_lanes(self._emit_lane_addresses(source.buffer, loop_indices))
            return self._load_vector(self._emit_address(source.buffer, loop_indices))
        if source.literal is None:
            address = self._emit_constant_address(source, loop_indices)
        elif abs(source.literal) in INLINED_LITERALS:
            return splat(source.literal)
        else:
            slot_index = self.slots.setdefault(LiteralSlot(source), len(self.slots))
            address = self.builder.emit_gep("double", "%table", str(slot_index))
        scalar = self.builder.emit_value(f"load double, ptr {address}, !invariant.load !{{}}")
        return self.builder.emit_broadcast(scalar, self.width)

    def _emit_constant_address(self, constant: Expr, loop_indices: Mapping[Axis, str]) -> str:
        base = self._load_slot(constant, "ptr")
        return self.builder.emit_gep("double", base, self._emit_offset(constant.axes, loop_indices))

    def _emit_lane_address(self, source: LoopTask | Expr, indices: dict[Axis, LaneIndex], lane: int) -> str:
        lane_indices = {axis: x if isinstance(x, str) else x[lane] for axis, x in indices.items()}
        loop_indices = self.loop_indices | lane_indices
        if isinstance(source, Expr):
            return self._emit_constant_address(source, loop_indices)
        assert source.buffer
        if source.buffer.is_lane_major:
            return self._emit_lane_addresses(source.buffer, loop_indices)[lane]
        return self.builder.emit_gep("double", self._emit_address(source.buffer, loop_indices), str(lane))

    def _emit_lane_addresses(self, buffer: Buffer, loop_indices: Mapping[Axis, str]) -> list[str]:
        builder, stride = self.builder, self._load_slot(StrideSlot(buffer))
        offset = self._emit_offset(buffer.axes, loop_indices)
        base = builder.emit_gep(self.vector_type, "%work", self._load_slot(buffer))
        lane_offsets = (builder.emit_multiply(lane, stride) for lane in self.lane_indices)
        bases = [builder.emit_gep("double", base, lane_offset) for lane_offset in lane_offsets]
        return [builder.emit_gep("double", lane_base, offset) for lane_base in bases]

    def _scatter_lanes(self, vector: str, addresses: Sequence[str]) -> None:
        for lane, address in enumerate(addresses):
            scalar = self.builder.emit_value(f"extractelement {self.vector_type} {vector}, i64 {lane}")
            self.builder.emit_line(f"store double {scalar}, ptr {address}")

    def _gather_lanes(self, addresses: Sequence[str]) -> str:
        builder, vector = self.builder, "poison"
        for lane, address in enumerate(addresses):
            x = builder.emit_value(f"load double, ptr {address}")
            vector = builder.emit_value(f"insertelement {self.vector_type} {vector}, double {x}, i64 {lane}")
        return vector

    def _emit_address(self, buffer: Buffer, loop_indices: Mapping[Axis, str]) -> str:
        base = self._emit_base_address(buffer)
        return self.builder.emit_gep(self.vector_type, base, self._emit_offset(buffer.axes, loop_indices))

    def _emit_offset(self, axes: Axes, loop_indices: Mapping[Axis, str]) -> str:
        offset = "0"
        for axis in axes:
            offset = self.builder.emit_multiply(offset, self._emit_size(axis))
            offset = self.builder.emit_add(offset, loop_indices[axis])
        return offset

    def _emit_base_address(self, buffer: Buffer) -> str:
        if not buffer.axes and buffer not in self.io_buffers:
            return self._get_alloca(buffer)
        return self.builder.emit_gep(self.vector_type, "%work", self._load_slot(buffer))

    def _get_alloca(self, owner: Buffer | LoopTask) -> str:
        if owner not in self.allocas:
            self.allocas[owner] = self.builder.emit_value(f"alloca {self.vector_type}", in_entry=True)
        return self.allocas[owner]

    def _emit_size(self, axis: Axis) -> str:
        return str(axis.size) if axis.static else self._load_slot(axis)

    def _emit_last_index(self, axis: Axis) -> str:
        return self.builder.emit_value(f"sub i64 {self._emit_size(axis)}, 1")

    def _load_slot(self, slot: Slot, ir_type: str = "i64") -> str:
        if slot not in self.slot_values:
            index = self.slots.setdefault(slot, len(self.slots))
            address = self.builder.emit_value(f"getelementptr i64, ptr %table, i64 {index}", in_entry=True)
            self.slot_values[slot] = self.builder.emit_value(f"load {ir_type}, ptr {address}", in_entry=True)
        return self.slot_values[slot]

    def _load_vector(self, address: str) -> str:
        return self.builder.emit_value(f"load {self.vector_type}, ptr {address}")

    def _store_vector(self, value: str, address: str) -> None:
        self.builder.emit_line(f"store {self.vector_type} {value}, ptr {address}")

    def _update_in_place(self, op: Operation, address: str, value: str) -> None:
        self._store_vector(self._emit_instructions(op, self._load_vector(address), value), address)


def _has_call(task: LoopTask) -> bool:
    op = task.node.op
    if isinstance(op, Operation):
        return not isinstance(op.native, Instructions)
    return task.callback is not None or (isinstance(op, Reduce) and op.kind in PRODUCT_REDUCTIONS)
