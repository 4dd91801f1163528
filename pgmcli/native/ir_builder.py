"""Builds one LLVM function as text, which is many times faster than building it from objects."""

import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager


class IRBuilder:
    def __init__(self) -> None:
        self.entry_lines: list[str] = []  # instructions of the entry block, which run once
        self.lines: list[str] = []
        self._name_counter = itertools.count()

    def generate_name(self) -> str:
        return f"%t{next(self._name_counter)}"

    def generate_names(self, count: int) -> list[str]:
        return [self.generate_name() for _ in range(count)]

    def emit_value(self, instruction: str, in_entry: bool = False) -> str:
        name = self.generate_name()
        (self.entry_lines if in_entry else self.lines).append(f"{name} = {instruction}")
        return name

    def emit_line(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit_label(self, name: str) -> None:
        self.emit_line(f"{name[1:]}:")

    def begin_block(self, label: str) -> str:
        """End the current block with a branch to a new block, and return its `label`."""
        self.emit_line(f"br label {label}")
        self.emit_label(label)
        return label

    @contextmanager
    def emit_loop(self, count: str, stride: int = 1) -> Iterator[str]:
        """Emit a loop from 0 up to `count`, which may be 0, and yield its index."""
        preheader, body, latch, exit_block, next_index = self.generate_names(5)
        self.begin_block(preheader)
        has_iterations = self.emit_value(f"icmp sgt i64 {count}, 0")
        self.emit_line(f"br i1 {has_iterations}, label {body}, label {exit_block}")
        self.emit_label(body)
        index = self.emit_value(f"phi i64 [0, {preheader}], [{next_index}, {latch}]")
        yield index
        self.begin_block(latch)
        self.emit_line(f"{next_index} = add nuw nsw i64 {index}, {stride}")
        has_next = self.emit_value(f"icmp slt i64 {next_index}, {count}")
        self.emit_line(f"br i1 {has_next}, label {body}, label {exit_block}")
        self.emit_label(exit_block)

    @contextmanager
    def emit_unlikely_branch(self, mask: str, width: int) -> Iterator[None]:
        """Emit a cold block that runs if any of the `width` lanes of `mask` is set."""
        condition = self.emit_value(f"call i1 @llvm.vector.reduce.or.v{width}i1(<{width} x i1> {mask})")
        body, exit_block = self.generate_names(2)
        weights = '!{!"branch_weights", i32 1, i32 2000}'
        self.emit_line(f"br i1 {condition}, label {body}, label {exit_block}, !prof {weights}")
        self.emit_label(body)
        yield
        self.begin_block(exit_block)

    def emit_add(self, a: str, b: str) -> str:
        return b if a == "0" else a if b == "0" else self.emit_value(f"add nsw i64 {a}, {b}")

    def emit_multiply(self, a: str, b: str) -> str:
        return "0" if a == "0" else self.emit_value(f"mul nsw i64 {a}, {b}")

    def emit_gep(self, ir_type: str, base: str, offset: str) -> str:
        if offset == "0":
            return base
        return self.emit_value(f"getelementptr {ir_type}, ptr {base}, i64 {offset}")

    def emit_broadcast(self, scalar: str, width: int) -> str:
        vector_type, mask = f"<{width} x double>", f"<{width} x i32> zeroinitializer"
        vector = self.emit_value(f"insertelement {vector_type} poison, double {scalar}, i64 0")
        return self.emit_value(f"shufflevector {vector_type} {vector}, {vector_type} poison, {mask}")

    def to_text(self) -> str:
        return "\n".join([*self.entry_lines, *self.lines])


def to_bits(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value), signed=True)


def format_double(value: float) -> str:
    return f"0x{to_bits(value) % 2**64:016X}"


def splat(value: float) -> str:
    return f"splat (double {format_double(value)})"
