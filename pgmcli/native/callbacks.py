"""Lets a kernel call Python to evaluate the operations that have no native code."""

import ctypes
import math
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, count_elements, get_shape
from pgmcli.native import jit
from pgmcli.native.schedule import Buffer, Callback

# This uses Python's C API, because a ctypes callback prints and drops an exception that escapes it, and a
# Ctrl-C during native code is raised on entry to the callback, before any `try`.
_CALLBACK_IR = r"""
@pgm.plain = private constant [4 x i8] c"LLL\00"
@pgm.failed = private constant [5 x i8] c"LLLN\00"
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyErr_GetRaisedException()
declare void @PyErr_WriteUnraisable(ptr)
declare void @Py_DecRef(ptr)
define internal void @pgm.callback(ptr %function, i64 %index, ptr %work, i64 %lanes) noinline nounwind {
%gil = call i32 @PyGILState_Ensure()
%at = ptrtoint ptr %work to i64
%first = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @pgm.plain,
    i64 %index, i64 %at, i64 %lanes)
call void @Py_DecRef(ptr %first)
%raised = icmp eq ptr %first, null
br i1 %raised, label %keep, label %done
keep:
%error = call ptr @PyErr_GetRaisedException()
%second = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @pgm.failed,
    i64 %index, i64 %at, i64 %lanes, ptr %error)
call void @Py_DecRef(ptr %second)
%again = icmp eq ptr %second, null
br i1 %again, label %report, label %done
report:
call void @PyErr_WriteUnraisable(ptr %function)
br label %done
done:
call void @PyGILState_Release(i32 %gil)
ret void
}"""


def define_callback() -> str:
    """Register the C API symbols; return the IR of `@pgm.callback`, which calls a `CallbackDispatcher`."""
    for line in _CALLBACK_IR.splitlines():
        if line.startswith("declare"):
            symbol = line.partition("@")[2].partition("(")[0]
            jit.register_symbol(symbol, ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value or 0)
    return _CALLBACK_IR


def compute_lane_stride(buffer: Buffer) -> int:
    """Round the size of `buffer` up to cache lines, so equal alignment gives lanes identical rounding."""
    return -(-count_elements(buffer.axes) // 8) * 8


class CallbackDispatcher:
    """Runs callbacks. After an exception, that thread's callbacks return NaN until it is re-raised."""

    def __init__(self, callbacks: Sequence[Callback], offsets: Mapping[Buffer, int], width: int) -> None:
        self._callbacks, self._offsets, self._width = callbacks, offsets, width
        self._pending_errors: dict[int, BaseException] = {}  # by thread id
        self._views: dict[tuple[Buffer, int], Array] = {}

    def __call__(self, index: int, workspace: int, count: int, error: BaseException | None = None) -> None:
        """Run callback `index` on the first `count` lanes, or record the `error` that it raised."""
        callback = self._callbacks[index]
        out = self._get_view(callback.result, workspace)[:count]
        if error is not None:
            self._pending_errors.setdefault(threading.get_ident(), error)
        if threading.get_ident() in self._pending_errors:
            return out.fill(math.nan)
        arrays = [
            self._get_view(x, workspace)[:count] if isinstance(x, Buffer) else evaluate_fixed(x)[None]
            for x in callback.sources
        ]
        with np.errstate(all="ignore"):
            return callback.op.evaluate_into(callback.node, arrays, out)

    def raise_pending_error(self) -> None:
        if self._pending_errors and threading.get_ident() in self._pending_errors:
            raise self._pending_errors.pop(threading.get_ident())

    def _get_view(self, buffer: Buffer, workspace: int) -> Array:
        if (buffer, workspace) not in self._views:
            address, stride = workspace + 8 * self._width * self._offsets[buffer], compute_lane_stride(buffer)
            memory = np.ctypeslib.as_array((ctypes.c_double * (self._width * stride)).from_address(address))
            lanes = memory.reshape(self._width, stride)[:, : count_elements(buffer.axes)]
            self._views[buffer, workspace] = lanes.reshape(self._width, *get_shape(buffer.axes))
        return self._views[buffer, workspace]
