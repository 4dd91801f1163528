"""Compiles functions written in the Python subset that the `types` module describes."""

import ast
import ctypes
import functools
import linecache
from collections.abc import Callable, Sequence
from typing import Any

from pgmcli.native import jit
from pgmcli.native.python_subset import expressions, types
from pgmcli.native.python_subset.expressions import VECTOR_WIDTH, Function, IRValue, make_constant
from pgmcli.native.python_subset.types import SCALAR_TYPES, simd_range

Block = Sequence[ast.stmt]


def compile_function[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Compile `function` to machine code, which runs without the GIL."""
    return _compile_cached(function)


@functools.cache
def _compile_cached(function: Function) -> Function:
    parameters, return_type = expressions.get_signature(function)
    module = jit.compile_module(_emit_module(function))
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(module.get_address("entry"))

    def call_compiled(*arguments: Any) -> Any:
        memory = types.CallMemory()
        words = memory.allocate_block([*zip(parameters.values(), arguments, strict=True), (int, 0)])
        entry(words.ctypes.data)
        memory.write_back_records()
        return types.read_scalar(return_type, words, -1) if return_type in SCALAR_TYPES else None

    vars(call_compiled)["module"] = module  # keeps the machine code alive
    return call_compiled


def _emit_module(root: Function) -> str:
    functions, ir_fragments = [root], [_emit_entry_point(root)]
    for function in functions:
        emitter = _FunctionEmitter(function)
        ir_fragments += [emitter.emit_function(), *emitter.declarations]
        functions += [callee for callee in dict.fromkeys(emitter.callees) if callee not in functions]
    return "\n".join(dict.fromkeys(ir_fragments))


def _emit_entry_point(function: Function) -> str:
    """Emit a wrapper that reads the arguments from `%words` and stores the result after them."""
    parameters, return_type = expressions.get_signature(function)
    emitter = expressions.ExpressionEmitter(function)
    offsets = types.compute_offsets(parameters.values())
    *addresses, result_address = (emitter.builder.emit_gep("i64", "%words", str(x)) for x in offsets)
    lvalues = map(IRValue, parameters.values(), addresses, strict=True)
    result = emitter.emit_direct_call(function, [emitter.emit_load(lvalue) for lvalue in lvalues])
    if return_type in SCALAR_TYPES:
        emitter.builder.emit_line(f"store {result}, ptr {result_address}")
    return f"define void @entry(ptr %words) {{\n{emitter.builder.to_text()}\nret void\n}}"


@functools.cache
def _parse_functions(path: str) -> dict[int, ast.FunctionDef]:
    """Return the functions of `path` by first line. One parse is much faster than `inspect.getsource`."""
    body = ast.parse("".join(linecache.getlines(path))).body
    return {node.lineno: node for node in body if isinstance(node, ast.FunctionDef)}


class _FunctionEmitter(expressions.ExpressionEmitter):
    """Emits one function. Every local gets a stack slot, which LLVM promotes to a register."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.parameters, self.return_type = expressions.get_signature(function)
        self.loop_targets: list[tuple[str, str]] = []  # the branch targets of `continue` and `break`

    def emit_function(self) -> str:
        code = self.function.__code__
        tree = _parse_functions(code.co_filename)[code.co_firstlineno]
        arguments = [IRValue(python_type, f"%.{name}") for name, python_type in self.parameters.items()]
        for name, value in zip(self.parameters, arguments, strict=True):
            self._emit_assignment(ast.Name(name), value)
        self._emit_block(tree.body)
        self.builder.emit_line("ret void" if self.return_type is type(None) else "unreachable")
        header = expressions.format_call(self.function, arguments)
        return f"define internal {header} nounwind {{\n{self.builder.to_text()}\n}}"

    def _emit_block(self, statements: Block) -> None:
        for statement in statements:
            self._emit_statement(statement)

    def _emit_statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(call):
                self.emit_expr(call)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)):
                values = [self.emit_expr(source) for source in sources]
                for target, value in zip(targets, values, strict=True):
                    self._emit_assignment(target, value)
            case ast.Assign([target], source):
                self._emit_assignment(target, self.emit_expr(source))
            case ast.AugAssign(target, operator, source):
                lvalue = self.emit_lvalue(target)
                value = self.emit_arithmetic(operator, self.emit_load(lvalue), self.emit_expr(source), node)
                self.emit_store(lvalue, value, node)
            case ast.If(test, body, orelse):
                self.emit_branch(test, lambda: self._emit_block(body), lambda: self._emit_block(orelse))
            case ast.While(test, body, []):
                self._emit_loop(lambda: self.emit_as_type(bool, test), body)
            case ast.For(ast.Name() as index, ast.Call(iterator, range_args), body, []):
                function = self.resolve_global(iterator)
                if function is not range and (function is not simd_range or len(range_args) != 1):
                    raise self.make_error(node)
                bounds = [self.emit_as_type(int, end) for end in range_args]
                start, end, step = [*[make_constant(0)] * (len(bounds) == 1), *bounds, make_constant(1)][:3]
                if function is simd_range:
                    self._emit_simd_for(index, end, body)
                else:
                    self._emit_for(index, start, end, step, body)
            case ast.Continue() | ast.Break():
                self._emit_terminator(f"br label {self.loop_targets[-1][isinstance(node, ast.Break)]}")
            case ast.Return(source):
                result = self.emit_as_type(self.return_type, source) if source else "void"
                self._emit_terminator(f"ret {result}")
            case _:
                raise self.make_error(node)

    def _emit_assignment(self, target: ast.expr, value: IRValue) -> None:
        if isinstance(target, ast.Name):
            if target.id not in self.locals:
                self.locals[target.id] = self.emit_alloca(value)
        elif value.python_type not in SCALAR_TYPES:
            raise self.make_error(target, "can be assigned only a scalar")
        self.emit_store(self.emit_lvalue(target), value, target)

    def _emit_terminator(self, instruction: str) -> None:
        self.builder.emit_line(instruction)
        self.builder.emit_label(self.builder.generate_name())  # an unreachable block for later statements

    def _emit_loop(
        self, emit_test: Callable[[], IRValue], body: Block, emit_prologue: Callable[[], None] = lambda: None
    ) -> None:
        builder = self.builder
        header_block, body_block, exit_block = builder.generate_names(3)
        builder.begin_block(header_block)
        builder.emit_line(f"br {emit_test()}, label {body_block}, label {exit_block}")
        builder.emit_label(body_block)
        emit_prologue()
        self.loop_targets.append((header_block, exit_block))
        self._emit_block(body)
        self.loop_targets.pop()
        builder.emit_line(f"br label {header_block}")
        builder.emit_label(exit_block)

    def _emit_for(self, index: ast.Name, start: IRValue, end: IRValue, step: IRValue, body: Block) -> None:
        counter = self.emit_alloca(start)
        self.emit_store(counter, start, index)

        def emit_test() -> IRValue:
            counter_value = self.emit_load(counter)
            is_below = self.emit_value(bool, f"icmp slt {counter_value}, {end.operand}")
            is_above = self.emit_value(bool, f"icmp sgt {counter_value}, {end.operand}")
            is_ascending = self.emit_value(bool, f"icmp sgt {step}, 0")
            return self.emit_value(bool, f"select {is_ascending}, {is_below}, {is_above}")

        def emit_prologue() -> None:
            self._emit_assignment(index, counter_value := self.emit_load(counter))
            self.emit_store(counter, self.emit_value(int, f"add {counter_value}, {step.operand}"), index)

        self._emit_loop(emit_test, body, emit_prologue)

    def _emit_simd_for(self, index: ast.Name, count: IRValue, body: Block) -> None:
        """Emit `body` as a vector loop with vector accumulators, followed by a scalar remainder loop."""
        outer_locals = self.locals
        names = self._find_accumulators(index, body)
        accumulators = {name: self.emit_alloca(IRValue(float, "", True)) for name in names}
        for accumulator in accumulators.values():
            self.emit_store(accumulator, make_constant(0.0), index)
        vector_end = self.emit_value(int, f"and {count}, {-VECTOR_WIDTH}")
        self.locals, self.lane_index = outer_locals | accumulators, index.id
        self._emit_for(index, make_constant(0), vector_end, make_constant(VECTOR_WIDTH), body)
        self.locals, self.lane_index = dict(outer_locals), None
        for name, accumulator in accumulators.items():
            vector = self.emit_load(accumulator)
            sums = [self.emit_value(float, f"extractelement {vector}, i64 {i}") for i in range(VECTOR_WIDTH)]
            while len(sums) > 1:
                sums = [*sums[2:], self.emit_arithmetic(ast.Add(), sums[0], sums[1], index)]
            total = self.emit_arithmetic(ast.Add(), self.emit_load(outer_locals[name]), sums[0], index)
            self.emit_store(outer_locals[name], total, index)
        self._emit_for(index, vector_end, count, make_constant(1), body)
        self.locals = outer_locals

    def _find_accumulators(self, index: ast.Name, body: Block) -> list[str]:
        """Return the accumulators of `body`. Raise TypeError for an evident loop-carried dependence."""
        accumulators = []
        for node in body:
            match node:
                case ast.AugAssign(ast.Name(name), ast.Add()) if name in self.locals:
                    accumulators.append(name)
                case ast.Assign([ast.Name(name)]) if name not in self.locals:
                    pass
                case ast.Assign([ast.Subscript(_, subscript)]) | ast.AugAssign(
                    ast.Subscript(_, subscript)
                ) if ast.unparse(subscript) == index.id:
                    pass
                case _:
                    raise self.make_error(node, "is not allowed in a `simd_range` loop")
        descendants = [child for node in body for child in ast.walk(node)]
        indices = [child.slice for child in descendants if isinstance(child, ast.Subscript)]
        for child in descendants:
            is_load = isinstance(child, ast.Name) and isinstance(child.ctx, ast.Load) and child not in indices
            if is_load and ast.unparse(child) in (*accumulators, index.id):
                raise self.make_error(child, "cannot be read in a `simd_range` loop")
        return list(dict.fromkeys(accumulators))
