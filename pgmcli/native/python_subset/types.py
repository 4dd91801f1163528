"""Defines the Python subset that `compile_function` compiles. Code in it also runs interpreted, slowly.

Values are `int` (64 bits), `float`, `bool`, `Floats`, `Ints`, `ForeignFunction`, dataclasses of these, and
lists of dataclasses. Parameters and results are annotated; a local keeps the type of its first value. The
subset has arithmetic, comparison, `if`, `while`, `for` over `range` or `simd_range`, `break`, `continue`,
`return`, slices without a step, `len`, `abs`, `min`, `max`, `int`, `float`, `math.exp`, `math.log`,
`math.sqrt`, module constants, and positional calls to other such functions.

Compiled code has no runtime checks: an index must be in [0, length), and a divisor must not be 0. In memory a
scalar occupies one 64-bit word, and an array or a list two.
"""

import ctypes
import functools
import typing
from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmcli.native.ir_builder import to_bits

Floats = NDArray[np.float64]  # contiguous and one-dimensional
Ints = NDArray[np.int64]


def simd_range(count: int) -> range:
    """Return a range of `count` independent iterations, which the compiler vectorises.

    The body may assign to its own locals and to elements of `Floats` at the index, and add to accumulators
    with `+=`. An accumulator is summed in the same order on every CPU, though not in Python's order.
    """
    return range(count)


@dataclass(frozen=True)
class ForeignFunction:
    """A C function that takes integers and arrays, and returns nothing."""

    address: int

    def __call__(self, *arguments: int | Floats | Ints) -> None:
        c_arguments = [arg.ctypes.data if isinstance(arg, np.ndarray) else int(arg) for arg in arguments]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(c_arguments))(self.address)(*c_arguments)


PythonType = Any  # a type annotation
SCALAR_TYPES = {int: "i64", float: "double", bool: "i1"}
SPAN_TYPE = "{ptr, i64}"  # the address of the first element, and the length


@functools.cache
def get_element_type(python_type: PythonType) -> PythonType:
    """Return the element type of an array or list `python_type`, or None for any other type."""
    if python_type in (Floats, Ints):
        return float if python_type == Floats else int
    return typing.get_args(python_type)[0] if getattr(python_type, "__origin__", None) is list else None


def to_llvm_type(python_type: PythonType) -> str:
    if python_type is type(None):
        return "void"
    if python_type in SCALAR_TYPES:
        return SCALAR_TYPES[python_type]
    if is_dataclass(python_type):
        return "ptr"
    if python_type in (Floats, Ints) or is_dataclass(get_element_type(python_type)):
        return SPAN_TYPE
    raise TypeError(f"type {python_type} is not supported by the compiled Python subset")


def compute_offsets(python_types: Iterable[PythonType]) -> list[int]:
    """Return the offset of each of `python_types` in 64-bit words, followed by the total size."""
    offsets = [0]
    for python_type in python_types:
        offsets.append(offsets[-1] + (2 if to_llvm_type(python_type) == SPAN_TYPE else 1))
    return offsets


@functools.cache
def get_field_layout(record_type: PythonType) -> dict[str, tuple[PythonType, int]]:
    python_types = typing.get_type_hints(record_type)
    offsets = compute_offsets(python_types.values())
    return {name: (python_types[name], offsets[i]) for i, name in enumerate(python_types)}


def read_scalar(python_type: PythonType, words: Ints, offset: int) -> int | float | bool:
    if python_type is float:
        return words.view(np.float64).item(offset)
    return bool(words.item(offset) & 1) if python_type is bool else words.item(offset)


class CallMemory:
    """The memory of one call. Arrays are shared with Python; records are copied in and copied back."""

    def __init__(self) -> None:
        self._blocks: list[Ints] = []  # references that keep the memory alive during the call
        self._records: dict[int, tuple[Any, Ints]] = {}

    def allocate_block(self, values: Iterable[tuple[PythonType, Any]]) -> Ints:
        words = [word for python_type, value in values for word in self._encode_value(python_type, value)]
        self._blocks.append(np.array(words, np.int64))
        return self._blocks[-1]

    def write_back_records(self) -> None:
        for record, words in self._records.values():
            for name, (python_type, offset) in get_field_layout(record.__class__).items():
                if python_type in SCALAR_TYPES:
                    vars(record)[name] = read_scalar(python_type, words, offset)

    def _encode_value(self, python_type: PythonType, value: Any) -> tuple[int, ...]:
        if python_type is float:
            return (to_bits(value),)
        if python_type is int or python_type is bool:
            return (int(value),)
        if python_type is ForeignFunction:
            return (value.address,)
        element_type = get_element_type(python_type)
        if element_type in SCALAR_TYPES:
            if value.dtype != element_type or value.ndim != 1 or not value.flags.c_contiguous:
                actual = f"{value.dtype} of shape {value.shape}"
                raise TypeError(f"expected a contiguous 1-D array of {element_type.__name__}, got {actual}")
            return value.ctypes.data, len(value)
        if element_type:
            return self.allocate_block((element_type, item) for item in value).ctypes.data, len(value)
        if id(value) not in self._records:
            layout = get_field_layout(python_type)
            fields = ((field_type, getattr(value, name)) for name, (field_type, _) in layout.items())
            self._records[id(value)] = value, self.allocate_block(fields)
        return (self._records[id(value)][1].ctypes.data,)
