"""Generates vector functions that call a compiled scalar function on each lane."""

import ctypes
import functools
import re

from pgmcli.expr.ops.elementwise import ScalarCall
from pgmcli.native import jit
from pgmcli.native.ir_builder import IRBuilder


def define_wrapper(call: ScalarCall, arity: int, width: int, namespace: str = "each") -> tuple[str, str]:
    """Return the name, without `@`, and the IR of a vector wrapper for `call`.

    `namespace` is part of the name, so that two emitters can add wrappers to one module without a clash.
    """
    name = f"pgm.{namespace}.{call.library}.{call.name}.{arity}.v{width}"
    # A unique alias prevents LLVM from rewriting the call, and declarations from clashing.
    symbol = f"{name}.scalar"
    jit.register_symbol(symbol, _resolve_address(call, arity))
    vector_type, builder = f"<{width} x double>", IRBuilder()
    skip_dispatch = ["i32 0"] * (call.library == "scipy")
    result = "poison"
    for lane in range(width):
        lanes = (builder.emit_value(f"extractelement {vector_type} %x{k}, i64 {lane}") for k in range(arity))
        scalar_args = [f"double {x}" for x in lanes]
        y = builder.emit_value(f"call double @{symbol}({', '.join(scalar_args + skip_dispatch)})")
        result = builder.emit_value(f"insertelement {vector_type} {result}, double {y}, i64 {lane}")
    parameters = ", ".join(f"{vector_type} %x{k}" for k in range(arity))
    return name, (
        f"declare double @{symbol}({', '.join(['double'] * arity + ['i32'] * len(skip_dispatch))}) nounwind\n"
        f"define internal {vector_type} @{name}({parameters}) noinline nounwind {{\n"
        f"{builder.to_text()}\nret {vector_type} {result}\n}}"
    )


@functools.cache
def _resolve_address(call: ScalarCall, arity: int) -> int:
    if call.library == "scipy":
        return _resolve_scipy_address(call.name, arity)
    # The interpreter is linked against libm, so its functions are among the process's own symbols.
    address = ctypes.cast(ctypes.CDLL(None)[call.name], ctypes.c_void_p).value
    assert address
    return address


def _resolve_scipy_address(name: str, arity: int) -> int:
    """Return the address of `name`. Cython exports each specialisation in a capsule named by signature."""
    from scipy.special import cython_special

    signature = f"double ({'double, ' * arity}int __pyx_skip_dispatch)".encode()
    api, argument_types = ctypes.pythonapi, (ctypes.py_object, ctypes.c_char_p)
    has_signature = ctypes.PYFUNCTYPE(ctypes.c_int, *argument_types)(("PyCapsule_IsValid", api))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)(("PyCapsule_GetPointer", api))
    for export_name, capsule in cython_special.__pyx_capi__.items():
        if re.sub(r"^__pyx_fuse(_\d+)+", "", export_name) == name and has_signature(capsule, signature):
            return get_pointer(capsule, signature)
    raise LookupError(f"scipy.special.cython_special has no function `{name}` that takes {arity} doubles")
