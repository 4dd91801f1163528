"""SciPy's BLAS and LAPACK, called in place and without the GIL, which `scipy.linalg` would hold."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from pgmcli.expr.graph import Array


def call_routine(name: str, *arguments: bytes | int | float | np.ndarray | ctypes.c_int) -> None:
    """Call the Fortran routine `name` with `arguments` by reference. It reads C arrays as transposed."""
    _load_routine(name, len(arguments))(*map(_to_reference, arguments))


def try_routine(name: str, *arguments: bytes | int | float | np.ndarray | ctypes.c_int) -> bool:
    """Call routine `name` with a status argument appended, and return whether it succeeded."""
    status = ctypes.c_int()
    call_routine(name, *arguments, status)
    return status.value == 0


def compute_pivoted_root(matrix: Array) -> Array:
    """Return R with R R' = the semidefinite `matrix` (Hammarling, Higham and Lucas 2007)."""
    n, factor = len(matrix), np.array(matrix, order="C")
    if try_routine("dpotrf", b"L", n, factor, n):  # faster, and accurate for badly scaled variances
        return np.triu(factor).T
    factor[...] = matrix
    permutation, rank = np.zeros(n, dtype=np.intc), ctypes.c_int()
    try_routine("dpstrf", b"L", n, factor, n, permutation, rank, -1.0, np.empty(2 * n))
    root = np.zeros((n, n))
    if rank.value:
        root[permutation - 1, : rank.value] = np.triu(factor[: rank.value]).T
    return root


def _to_reference(argument: bytes | int | float | np.ndarray | ctypes.c_int) -> object:
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return argument.ctypes.data
    return ctypes.byref(argument) if isinstance(argument, ctypes.c_int) else _reference_constant(argument)


@functools.lru_cache(maxsize=256, typed=True)
def _reference_constant(value: bytes | int | float) -> object:
    """Return a reference to `value`. Routines only read it, so calls can share it."""
    if isinstance(value, bytes):
        return value
    return ctypes.byref(ctypes.c_int(value) if isinstance(value, int) else ctypes.c_double(value))


@functools.cache
def _load_routine(name: str, arity: int) -> Callable[..., None]:
    from scipy.linalg import cython_blas, cython_lapack

    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    name_prototype = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_prototype(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    pointer = pointer_prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(pointer)
