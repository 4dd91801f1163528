"""Tests that compiled functions match the same source run by the Python interpreter."""

import copy
import ctypes
import math
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

from pgmcli.native.python_subset import xoshiro
from pgmcli.native.python_subset.statements import compile_function
from pgmcli.native.python_subset.types import Floats, ForeignFunction, Ints, simd_range

MAX_DIVISOR = 7


def apply_integer_ops(a: int, b: int, out: Ints) -> bool:
    out[0], out[1], out[2] = a // b, a % b, abs(a) - max(a, b) * min(a, -b)
    out[3] = ((a << 3) ^ (b >> 1)) | (a & b)
    out[4] = int(a / b) + (a < b)
    return (a >= b or a == 0) and not b > MAX_DIVISOR


def apply_float_ops(x: float, count: int) -> float:
    y = math.exp(-abs(x)) + math.log(1 + x * x) / math.sqrt(count) if x != 0 else -math.inf
    return min(y, 2) + max(float(count), x)


def run_control_flow(values: Ints) -> int:
    total = 0
    for index in range(len(values) - 1, -1, -1):
        if values[index] % 2 == 0:
            continue
        if values[index] > 90:
            break
        quotient = values[index]
        while quotient > 0:
            for inner_index in range(2, quotient):
                total += inner_index
            quotient //= 3
        if total > 9000:
            return -factorial(index % 9)
    return total


def factorial(n: int) -> int:
    return n * factorial(n - 1) if n > 1 else 1


def run_vector_loop(a: Floats, b: Floats, factor: int) -> float:
    total, b_tail = 1.0, b[1:]
    for index in simd_range(len(b_tail)):
        term = max(a[index], 0.5) * factor - math.sqrt(abs(b_tail[index])) / b[0]
        a[index] -= term
        total += term * a[index]
    return total


@dataclass
class Counter:
    samples: Floats
    count: int = 0
    mean: float = 0.0
    is_odd: bool = False


@dataclass
class CounterGroup:
    counters: list[Counter]
    fill_callback: ForeignFunction


def update_counters(group: CounterGroup) -> None:
    for index in range(len(group.counters)):
        counter = group.counters[index]
        group.fill_callback(counter.samples[1:], index + 2)
        counter.count += 1
        counter.mean, counter.is_odd = counter.samples[1] / 4, not counter.is_odd


def fill_random_arrays(state: Ints, uniforms: Floats, normals: Floats) -> None:
    for index in range(len(uniforms)):
        uniforms[index], normals[index] = xoshiro.draw_uniform(state), xoshiro.draw_normal(state)


def change_variable_type(x: float) -> int:
    count = 0
    count += x
    return count


def write_next_element(a: Floats) -> None:
    for index in simd_range(len(a) - 1):
        a[index + 1] = a[index]


def compute_prefix_sum(a: Floats) -> None:
    total = 0.0
    for index in simd_range(len(a)):
        total += a[index]
        a[index] = total


def build_list_literal(n: int) -> int:
    return len([n])


def test_integer_arithmetic_matches_interpreter():
    for a in range(-9, 10):
        for b in (-4, -1, 3, 9):
            actual, expected = np.zeros(5, np.int64), np.zeros(5, np.int64)
            assert compile_function(apply_integer_ops)(a, b, actual) is apply_integer_ops(a, b, expected)
            assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("x", [-30.5, 0.0, 1e-3, 4.0, math.nan])
def test_float_arithmetic_matches_interpreter(x):
    assert compile_function(apply_float_ops)(x, 3) == pytest.approx(
        apply_float_ops(x, 3), rel=1e-15, nan_ok=True
    )


def test_control_flow_matches_interpreter():
    rng = np.random.default_rng(0)
    for length in range(40):
        values = rng.integers(0, 95, length)
        assert compile_function(run_control_flow)(values) == run_control_flow(values)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 100])
def test_vector_loop_matches_interpreter(length):
    a, b = np.random.default_rng(length).normal(size=(2, length + 1))
    expected = a.copy()
    assert compile_function(run_vector_loop)(a, b, 3) == pytest.approx(
        run_vector_loop(expected, b, 3), rel=1e-13
    )
    assert np.array_equal(a, expected)


def test_records_and_foreign_calls_match_interpreter():
    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double), ctypes.c_int64)
    def store_value(buffer, value):
        buffer[0] = value

    shared_counter = Counter(np.zeros(2))
    native_group = CounterGroup(
        [shared_counter, Counter(np.ones(3), 5), shared_counter],
        ForeignFunction(ctypes.cast(store_value, ctypes.c_void_p).value),
    )
    python_group = copy.deepcopy(native_group)
    compile_function(update_counters)(native_group)
    update_counters(python_group)
    for group in (native_group, python_group):
        states = [
            (counter.samples.tolist(), counter.count, counter.mean, counter.is_odd)
            for counter in group.counters[:2]
        ]
        assert states == [([0, 4], 2, 1.0, False), ([1, 3, 1], 6, 0.75, True)]


@pytest.mark.parametrize(
    "function", [change_variable_type, write_next_element, compute_prefix_sum, build_list_literal]
)
def test_unsupported_construct_raises_type_error(function):
    with pytest.raises(TypeError, match=function.__name__):
        compile_function(function)


@pytest.mark.parametrize("array", [np.zeros(4, np.float32), np.zeros(8)[::2], np.zeros((2, 2))])
def test_unsupported_array_dtype_or_layout_raises_type_error(array):
    with pytest.raises(TypeError, match="contiguous"):
        compile_function(run_vector_loop)(array, np.ones(2), 1)


def test_compiled_rng_matches_interpreter_and_target_distributions():
    state = xoshiro.seed_state(np.random.default_rng(1))
    expected, actual = np.empty((2, 200)), np.empty((2, 200_000))
    fill_random_arrays(state.copy(), *expected)
    compile_function(fill_random_arrays)(state, *actual)
    assert actual[:, :200] == pytest.approx(expected, rel=1e-14)
    assert stats.kstest(actual[0], "uniform").pvalue > 1e-4
    assert stats.kstest(actual[1], "norm").pvalue > 1e-4
    assert abs(np.corrcoef(actual[0, 1:], actual[0, :-1])[0, 1]) < 4.5 / math.sqrt(200_000)
