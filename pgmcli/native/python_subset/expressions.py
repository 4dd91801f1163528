"""Emits LLVM IR for the expressions of the compiled Python subset."""

import ast
import builtins
import functools
import math
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pgmcli.native.ir_builder import IRBuilder, format_double
from pgmcli.native.python_subset import types
from pgmcli.native.python_subset.types import SCALAR_TYPES, SPAN_TYPE, PythonType, to_llvm_type

Function = Callable[..., Any]
BlockEmitter = Callable[[], None]

VECTOR_WIDTH = 8  # independent of the CPU, so that sums are reproducible across machines
VECTOR_TYPE = f"<{VECTOR_WIDTH} x double>"
FLOAT_OPERATORS = {ast.Add: "fadd", ast.Sub: "fsub", ast.Mult: "fmul", ast.Div: "fdiv"}
BIT_OPERATORS = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "ashr"}
INT_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", **BIT_OPERATORS}
COMPARISONS = {  # the integer and floating-point predicates
    ast.Eq: ("eq", "oeq"),
    ast.NotEq: ("ne", "une"),
    ast.Lt: ("slt", "olt"),
    ast.LtE: ("sle", "ole"),
    ast.Gt: ("sgt", "ogt"),
    ast.GtE: ("sge", "oge"),
}
INTRINSICS: dict[Function, str] = {math.exp: "exp", math.log: "log", math.sqrt: "sqrt", abs: "fabs"}


class IRValue(NamedTuple):
    """A typed LLVM operand. For an lvalue, `operand` is the address."""

    python_type: PythonType
    operand: str
    is_vector: bool = False  # one float for each of `VECTOR_WIDTH` loop iterations

    @property
    def ir_type(self) -> str:
        return VECTOR_TYPE if self.is_vector else to_llvm_type(self.python_type)

    def __str__(self) -> str:
        return f"{self.ir_type} {self.operand}"


def make_constant(value: bool | int | float) -> IRValue:
    if isinstance(value, float):
        return IRValue(float, format_double(value))
    return IRValue(type(value), str(value).lower())


def format_call(function: Function, arguments: Iterable[IRValue]) -> str:
    """Return the result type, symbol and `arguments` of `function`, for a call or a definition."""
    symbol = f'@"{function.__module__}.{function.__qualname__}"'
    return f"{to_llvm_type(get_signature(function)[1])} {symbol}({', '.join(map(str, arguments))})"


@functools.cache
def get_signature(function: Function) -> tuple[dict[str, PythonType], PythonType]:
    parameters = typing.get_type_hints(function)
    return_type = parameters.pop("return")
    return parameters, return_type


class ExpressionEmitter:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.builder = IRBuilder()
        self.locals: dict[str, IRValue] = {}  # lvalues, by name
        self.lane_index: str | None = None  # set while the vectorised body of a `simd_range` loop is emitted
        self.callees: list[Function] = []
        self.declarations: list[str] = []

    def make_error(self, node: ast.AST, message: str = "is not in the compiled Python subset") -> TypeError:
        return TypeError(f"in {self.function.__qualname__}: `{ast.unparse(node).splitlines()[0]}` {message}")

    def emit_value(self, python_type: PythonType, instruction: str, is_vector: bool = False) -> IRValue:
        return IRValue(python_type, self.builder.emit_value(instruction), is_vector)

    def emit_alloca(self, prototype: IRValue) -> IRValue:
        address = self.builder.emit_value(f"alloca {prototype.ir_type}", in_entry=True)
        return prototype._replace(operand=address)

    def emit_load(self, lvalue: IRValue) -> IRValue:
        operand = self.builder.emit_value(f"load {lvalue.ir_type}, ptr {lvalue.operand}, align 8")
        return lvalue._replace(operand=operand)

    def emit_store(self, lvalue: IRValue, value: IRValue, node: ast.AST) -> None:
        value = self.convert_value(value, lvalue, node)
        self.builder.emit_line(f"store {value}, ptr {lvalue.operand}, align 8")

    def convert_value(self, value: IRValue, prototype: IRValue, node: ast.AST) -> IRValue:
        if value.python_type is bool and prototype.python_type in (int, float):
            value = self.emit_value(int, f"zext {value} to i64")
        if value.python_type is int and prototype.python_type is float:
            value = self.emit_value(float, f"sitofp {value} to double")
        if value.python_type != prototype.python_type or value.is_vector > prototype.is_vector:
            raise self.make_error(node, f"has type {value.ir_type}, expected {prototype.ir_type}")
        if prototype.is_vector and not value.is_vector:
            return IRValue(float, self.builder.emit_broadcast(value.operand, VECTOR_WIDTH), True)
        return value

    def emit_as_type(self, python_type: PythonType, node: ast.expr) -> IRValue:
        return self.convert_value(self.emit_expr(node), IRValue(python_type, ""), node)

    def resolve_global(self, node: ast.expr) -> Any:
        """Return the module-level object that `node` names, or None if it names none."""
        match node:
            case ast.Name(name) if name not in self.locals:
                return self.function.__globals__.get(name, getattr(builtins, name, None))
            case ast.Attribute(owner, name) if (module := self.resolve_global(owner)) is not None:
                return getattr(module, name)
        return None

    def emit_lvalue(self, node: ast.expr) -> IRValue:
        match node:
            case ast.Name(name) if name in self.locals:
                return self.locals[name]
            case ast.Attribute(owner, name) if (record := self.emit_expr(owner)).ir_type == "ptr":
                python_type, offset = types.get_field_layout(record.python_type)[name]
                return IRValue(python_type, self.builder.emit_gep("i64", record.operand, str(offset)))
            case ast.Subscript(owner, index):
                array = self.emit_expr(owner)
                element_type = types.get_element_type(array.python_type)
                is_vector = element_type is float and ast.unparse(index) == self.lane_index
                index_names = [child.id for child in ast.walk(index) if isinstance(child, ast.Name)]
                if element_type and (is_vector or self.lane_index not in index_names):
                    address = self._emit_element_address(array, self.emit_as_type(int, index))
                    return IRValue(element_type, address, is_vector)
        raise self.make_error(node)

    def emit_expr(self, node: ast.expr) -> IRValue:
        if type(global_value := self.resolve_global(node)) in SCALAR_TYPES:
            return make_constant(global_value)
        match node:
            case ast.Constant(bool() | int() | float() as number):
                return make_constant(number)
            case ast.Subscript(owner, ast.Slice(lower, upper, None)):
                array = self.emit_expr(owner)
                start = self.emit_as_type(int, lower) if lower else make_constant(0)
                end = self.emit_as_type(int, upper) if upper else self._emit_length(array)
                address = self._emit_element_address(array, start)
                span = self.builder.emit_value(f"insertvalue {array}, ptr {address}, 0")
                length = self.emit_value(int, f"sub {end}, {start.operand}")
                return self.emit_value(array.python_type, f"insertvalue {SPAN_TYPE} {span}, {length}, 1")
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self.emit_load(self.emit_lvalue(node))
            case ast.BinOp(left, operator, right):
                return self.emit_arithmetic(operator, self.emit_expr(left), self.emit_expr(right), node)
            case ast.UnaryOp(ast.USub(), operand):
                return self.emit_arithmetic(ast.Mult(), make_constant(-1), self.emit_expr(operand), node)
            case ast.UnaryOp(ast.Not(), operand):
                return self.emit_value(bool, f"xor {self.emit_as_type(bool, operand)}, true")
            case ast.Compare(left, [relation], [right]) if type(relation) in COMPARISONS:
                a, b = self._promote_operands(self.emit_expr(left), self.emit_expr(right), node)
                if not a.is_vector:
                    return self.emit_value(bool, _format_comparison(type(relation), a, b))
            case ast.BoolOp(bool_op, [left, *operands]):
                right = ast.BoolOp(bool_op, operands) if len(operands) > 1 else operands[0]
                if isinstance(bool_op, ast.And):
                    return self._emit_conditional(left, right, ast.Constant(False))
                return self._emit_conditional(left, ast.Constant(True), right)
            case ast.IfExp(test, body, orelse):
                return self._emit_conditional(test, body, orelse)
            case ast.Call(callee, arguments, []):
                return self._emit_call(callee, [self.emit_expr(argument) for argument in arguments], node)
        raise self.make_error(node)

    def emit_arithmetic(self, operator: ast.operator, a: IRValue, b: IRValue, node: ast.AST) -> IRValue:
        if isinstance(operator, ast.Div):
            a = self.convert_value(a, IRValue(float, "", a.is_vector), node)
        a, b = self._promote_operands(a, b, node)
        if opcode := (FLOAT_OPERATORS if a.python_type is float else INT_OPERATORS).get(type(operator)):
            return self.emit_value(a.python_type, f"{opcode} {a}, {b.operand}", a.is_vector)
        if a.python_type is not int or not isinstance(operator, ast.FloorDiv | ast.Mod):
            raise self.make_error(node)
        # Python's division rounds towards -inf, and LLVM's towards 0.
        remainder = self.emit_value(int, f"srem {a}, {b.operand}")
        sign_bits = self.emit_value(int, f"xor {remainder}, {b.operand}")
        has_opposite_signs = self.emit_value(bool, f"icmp slt {sign_bits}, 0")
        is_inexact = self.builder.emit_value(f"icmp ne {remainder}, 0")
        needs_adjustment = self.emit_value(bool, f"and {has_opposite_signs}, {is_inexact}")
        if isinstance(operator, ast.Mod):
            adjustment = self.builder.emit_value(f"select {needs_adjustment}, {b}, i64 0")
            return self.emit_value(int, f"add {remainder}, {adjustment}")
        quotient = self.emit_value(int, f"sdiv {a}, {b.operand}")
        return self.emit_arithmetic(ast.Sub(), quotient, needs_adjustment, node)

    def emit_branch(self, test: ast.expr, emit_then: BlockEmitter, emit_else: BlockEmitter) -> None:
        builder = self.builder
        then_block, else_block, merge_block = builder.generate_names(3)
        builder.emit_line(f"br {self.emit_as_type(bool, test)}, label {then_block}, label {else_block}")
        for label, emit_body in ((then_block, emit_then), (else_block, emit_else)):
            builder.emit_label(label)
            emit_body()
            builder.emit_line(f"br label {merge_block}")
        builder.emit_label(merge_block)

    def _emit_conditional(self, test: ast.expr, body: ast.expr, orelse: ast.expr) -> IRValue:
        result_slots: list[IRValue] = []

        def store_result(node: ast.expr) -> None:
            value = self.emit_expr(node)
            result_slots.append(result_slots[0] if result_slots else self.emit_alloca(value))
            self.emit_store(result_slots[0], value, node)

        self.emit_branch(test, lambda: store_result(body), lambda: store_result(orelse))
        return self.emit_load(result_slots[0])

    def _emit_length(self, array: IRValue) -> IRValue:
        return self.emit_value(int, f"extractvalue {array}, 1")

    def _emit_element_address(self, array: IRValue, index: IRValue) -> str:
        base = self.builder.emit_value(f"extractvalue {array}, 0")
        return self.builder.emit_gep("i64", base, index.operand)

    def _promote_operands(self, a: IRValue, b: IRValue, node: ast.AST) -> tuple[IRValue, IRValue]:
        python_type = float if float in (a.python_type, b.python_type) else int
        prototype = IRValue(python_type, "", a.is_vector or b.is_vector)
        return self.convert_value(a, prototype, node), self.convert_value(b, prototype, node)

    def _emit_call(self, callee: ast.expr, arguments: list[IRValue], node: ast.expr) -> IRValue:
        function = self.resolve_global(callee)
        match arguments:
            case _ if function is None:
                c_arguments = ", ".join(map(self._emit_c_argument, arguments))
                pointer = self.emit_as_type(types.ForeignFunction, callee)
                self.builder.emit_line(f"call void {pointer.operand}({c_arguments})")
                return IRValue(type(None), "")
            case [a] if function is len:
                return self._emit_length(a)
            case [a] if function is int and a.python_type is float:
                return self.emit_value(int, f"fptosi {a} to i64")
            case [a] if function in (int, float):
                return self.convert_value(a, IRValue(function, "", a.is_vector), node)
            case [a] if function is abs and a.python_type is int:
                return self._emit_min_max(ast.Gt, a, self.emit_value(int, f"sub i64 0, {a.operand}"))
            case [a] if function in INTRINSICS:
                a = self.convert_value(a, IRValue(float, "", a.is_vector), node)
                name = f"{a.ir_type} @llvm.{INTRINSICS[function]}.{f'v{VECTOR_WIDTH}' * a.is_vector}f64"
                self.declarations.append(f"declare {name}({a.ir_type})")
                return self.emit_value(float, f"call {name}({a})", a.is_vector)
            case [a, b] if function in (min, max):
                a, b = self._promote_operands(a, b, node)
                return self._emit_min_max(ast.Lt if function is min else ast.Gt, a, b)
        if not hasattr(function, "__code__") or self.lane_index:
            raise self.make_error(node)
        pairs = zip(arguments, get_signature(function)[0].values(), strict=True)
        values = [self.convert_value(value, IRValue(python_type, ""), node) for value, python_type in pairs]
        return self.emit_direct_call(function, values)

    def _emit_c_argument(self, x: IRValue) -> str:
        return f"ptr {self._emit_element_address(x, make_constant(0))}" if x.ir_type == SPAN_TYPE else str(x)

    def emit_direct_call(self, function: Function, arguments: Iterable[IRValue]) -> IRValue:
        self.callees.append(function)
        call, return_type = f"call {format_call(function, arguments)}", get_signature(function)[1]
        if return_type is type(None):
            self.builder.emit_line(call)
            return IRValue(return_type, "")
        return self.emit_value(return_type, call)

    def _emit_min_max(self, relation: type[ast.cmpop], a: IRValue, b: IRValue) -> IRValue:
        """Select `b` if it satisfies `relation` against `a`, else `a`, as Python's `min` and `max` do."""
        is_b_selected = self.builder.emit_value(_format_comparison(relation, b, a))
        mask_type = f"<{VECTOR_WIDTH} x i1>" if a.is_vector else "i1"
        return self.emit_value(a.python_type, f"select {mask_type} {is_b_selected}, {b}, {a}", a.is_vector)


def _format_comparison(relation: type[ast.cmpop], a: IRValue, b: IRValue) -> str:
    int_predicate, float_predicate = COMPARISONS[relation]
    opcode = f"fcmp {float_predicate}" if a.python_type is float else f"icmp {int_predicate}"
    return f"{opcode} {a}, {b.operand}"
