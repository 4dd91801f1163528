"""Defines vector types whose operators emit LLVM IR, so that a routine reads as its formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pgmcli.native.ir_builder import IRBuilder, splat


@dataclass
class FunctionBody:
    """The state of the LLVM function that is being emitted."""

    width: int
    builder: IRBuilder = field(default_factory=IRBuilder)
    block: str = "%start"
    helpers: dict[str, str] = field(default_factory=dict)  # the IR of the functions that it calls, by name


class _Vector:
    element_type: str

    def __init__(self, body: FunctionBody, name: str) -> None:
        self.body = body
        self.name = name
        self.ir_type = f"<{body.width} x {self.element_type}>"

    def __str__(self) -> str:
        return f"{self.ir_type} {self.name}"

    def _emit_vector[Result: _Vector](self, result_type: type[Result], instruction: str) -> Result:
        return result_type(self.body, self.body.builder.emit_value(instruction))


class MaskVector(_Vector):
    element_type = "i1"

    def __or__(self, other: MaskVector) -> MaskVector:
        return self._emit_vector(MaskVector, f"or {self}, {other.name}")

    def select(self, true_value: FloatVector | float, false_value: FloatVector | float) -> FloatVector:
        a, b = _to_vector(self.body, true_value), _to_vector(self.body, false_value)
        return self._emit_vector(FloatVector, f"select {self}, {a}, {b}")

    def select_unlikely(
        self, defaults: Sequence[FloatVector | float], slow_path: Callable[[], Sequence[FloatVector]]
    ) -> list[FloatVector]:
        """Return `defaults`, with `slow_path()` in the set lanes. It runs only if some lane is set."""
        body, builder = self.body, self.body.builder
        entry_block, merge_block = body.block, builder.generate_name()
        with builder.emit_unlikely_branch(self.name, body.width):
            # A phi must name its predecessor block, so start a block with a known label.
            body.block = builder.begin_block(builder.generate_name())
            slow_values = list(map(self.select, slow_path(), defaults, strict=True))
            slow_block = body.block
        phi_values = []
        for slow_value, default in zip(slow_values, defaults, strict=True):
            sources = f"[{_to_vector(body, default).name}, {entry_block}], [{slow_value.name}, {slow_block}]"
            phi_values.append(self._emit_vector(FloatVector, f"phi {slow_value.ir_type} {sources}"))
        body.block = builder.begin_block(merge_block)
        return phi_values


class IntVector(_Vector):
    """A vector of unsigned 64-bit integers, with wraparound arithmetic."""

    element_type = "i64"

    def _emit_binary(self, instruction: str, other: IntVector | int) -> str:
        operand = other.name if isinstance(other, IntVector) else f"splat (i64 {other})"
        return self.body.builder.emit_value(f"{instruction} {self}, {operand}")

    def __add__(self, other: IntVector | int) -> IntVector:
        return IntVector(self.body, self._emit_binary("add", other))

    def __sub__(self, other: IntVector | int) -> IntVector:
        return IntVector(self.body, self._emit_binary("sub", other))

    def __and__(self, other: IntVector | int) -> IntVector:
        return IntVector(self.body, self._emit_binary("and", other))

    def __or__(self, other: IntVector | int) -> IntVector:
        return IntVector(self.body, self._emit_binary("or", other))

    def __xor__(self, other: IntVector | int) -> IntVector:
        return IntVector(self.body, self._emit_binary("xor", other))

    def __lshift__(self, count: int) -> IntVector:
        return IntVector(self.body, self._emit_binary("shl", count))

    def __rshift__(self, count: int) -> IntVector:
        return IntVector(self.body, self._emit_binary("lshr", count))

    def __ge__(self, other: int) -> MaskVector:
        return MaskVector(self.body, self._emit_binary("icmp uge", other))

    def as_real(self) -> FloatVector:
        return self._emit_vector(FloatVector, f"bitcast {self} to <{self.body.width} x double>")


class FloatVector(_Vector):
    """A vector of doubles. Operators round once and are never reordered; NaN compares false."""

    element_type = "double"

    def _emit_binary(self, instruction: str, other: FloatVector | float) -> str:
        return self.body.builder.emit_value(f"{instruction} {self}, {_to_vector(self.body, other).name}")

    def __add__(self, other: FloatVector | float) -> FloatVector:
        return FloatVector(self.body, self._emit_binary("fadd", other))

    def __sub__(self, other: FloatVector | float) -> FloatVector:
        return FloatVector(self.body, self._emit_binary("fsub", other))

    def __mul__(self, other: FloatVector | float) -> FloatVector:
        return FloatVector(self.body, self._emit_binary("fmul", other))

    def __truediv__(self, other: FloatVector | float) -> FloatVector:
        return FloatVector(self.body, self._emit_binary("fdiv", other))

    def __rsub__(self, other: float) -> FloatVector:
        return _to_vector(self.body, other) - self

    def __rtruediv__(self, other: float) -> FloatVector:
        return _to_vector(self.body, other) / self

    def __neg__(self) -> FloatVector:
        return self._emit_vector(FloatVector, f"fneg {self}")

    def __abs__(self) -> FloatVector:
        return self.call_intrinsic("fabs")

    def __lt__(self, other: float) -> MaskVector:
        return MaskVector(self.body, self._emit_binary("fcmp olt", other))

    def __gt__(self, other: float) -> MaskVector:
        return MaskVector(self.body, self._emit_binary("fcmp ogt", other))

    def equals(self, other: float) -> MaskVector:
        return MaskVector(self.body, self._emit_binary("fcmp oeq", other))

    def clamp_min(self, low: float) -> FloatVector:
        """Return the maximum of this vector and `low`. NaN propagates, as in `clamp_max`."""
        return (self < low).select(low, self)

    def clamp_max(self, high: float) -> FloatVector:
        return (self > high).select(high, self)

    def as_bits(self) -> IntVector:
        return self._emit_vector(IntVector, f"bitcast {self} to <{self.body.width} x i64>")

    def call_function(self, function: str, *operands: FloatVector | float) -> FloatVector:
        arguments = ", ".join(str(_to_vector(self.body, value)) for value in (self, *operands))
        return self._emit_vector(FloatVector, f"call {self.ir_type} @{function}({arguments})")

    def call_intrinsic(self, name: str, *operands: FloatVector | float) -> FloatVector:
        return self.call_function(f"llvm.{name}.v{self.body.width}f64", *operands)


def _to_vector(body: FunctionBody, value: FloatVector | float) -> FloatVector:
    return value if isinstance(value, FloatVector) else FloatVector(body, splat(value))


def muladd(a: FloatVector, b: FloatVector | float, c: FloatVector | float) -> FloatVector:
    """Return `a * b + c`. Only some CPUs fuse it, so no formula may rely on a single rounding."""
    return a.call_intrinsic("fmuladd", b, c)


def evaluate_polynomial(x: FloatVector, coefficients: Sequence[float]) -> FloatVector:
    """Evaluate `coefficients` at `x` by Horner's rule in x², which halves the dependency chain."""
    pairs = [muladd(x, high, low) for low, high in zip(coefficients[::2], coefficients[1::2], strict=False)]
    terms: list[FloatVector | float] = [*pairs, *coefficients[2 * len(pairs) :]]
    square, result = x * x, _to_vector(x.body, terms.pop())
    for term in reversed(terms):
        result = muladd(result, square, term)
    return result
