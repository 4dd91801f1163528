import signal
from dataclasses import dataclass, field

import numpy as np
import pytest

from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import ArrayOp, Axis, intern_node, make_data, make_input
from pgmcli.expr.linalg import decompositions
from pgmcli.expr.linalg.structure import identity
from pgmcli.expr.ops.arithmetic import exp, where
from pgmcli.expr.ops.indexing import rename_axis, take
from pgmcli.expr.ops.scan import scan
from pgmcli.native import kernel as kernels
from pgmcli.native.kernel import Kernel


@dataclass(eq=False)
class DoublingOp(ArrayOp):
    batch_sizes: list = field(default_factory=list)

    def __call__(self, x):
        return intern_node(self, (x,), x.axes)

    def estimate_cost(self, node):
        return 1e6

    def evaluate(self, node, arrays):
        self.batch_sizes.append(len(arrays[0]))
        if (arrays[0] == -1).any():
            raise ValueError("negative")
        if (arrays[0] == -2).any():
            signal.raise_signal(signal.SIGINT)
        return 2 * arrays[0]


def test_callback_skips_padding_lanes_and_adds_to_kernel_cost():
    x, op = make_input("x"), DoublingOp()
    kernel = Kernel([x], [(op(x + 1) + 1, ())], width=4)
    np.testing.assert_array_equal(kernel(np.arange(5.0)[:, None])[:, 0], 2 * np.arange(5) + 3)
    assert op.batch_sizes == [4, 1]
    assert kernel.cost_ns > 1e6


@pytest.mark.parametrize(
    ("jobs", "last_input", "error_type"), [(1, -2, KeyboardInterrupt), (2, -1, ValueError)]
)
def test_callback_exception_propagates_and_is_cleared(jobs, last_input, error_type):
    x = make_input("x")
    kernel = Kernel([x], [(DoublingOp()(x), ())], jobs, width=2)
    with pytest.raises(error_type):
        kernel(np.array([[0], [1], [2], [last_input]]))
    np.testing.assert_array_equal(kernel(np.ones((4, 1))), 2)


def test_callbacks_in_scan_and_gather_match_numpy():
    time_axis, state_axis, op = Axis("time", 5), Axis("cell", 3), DoublingOp()
    x, index = make_input("x", [state_axis]), make_input("at")
    increments = make_data(np.arange(5), [time_axis])
    (states,) = scan(time_axis, [x], lambda state: [op(state + increments) + op(x)])
    result = states + take(op(exp(x)), {state_axis: index})
    points = np.random.default_rng(0).integers(0, 3, (7, 4)).astype(float)
    (expected,) = evaluate([result], {x: points[:, :3], index: points[:, 3]})
    np.testing.assert_allclose(Kernel([x, index], [(result, result.axes)])(points), expected.reshape(7, -1))


def test_workspace_limit_reduces_vector_width_with_identical_results(monkeypatch):
    row, column = Axis("row", 37), Axis("column", 37)
    length_scale, x = make_input("length"), make_data(np.linspace(0, 5, 37), [row])
    matrix = exp(-abs(x - rename_axis(x, row, column)) / length_scale) + where(identity(row, column), 0.1, 0)
    outputs = [(decompositions.gaussian_log_density(matrix, x, row, column), ())]
    points = np.linspace(1, 2, 21)[:, None]
    vector_kernel = Kernel([length_scale], outputs, jobs=2, width=8)
    monkeypatch.setattr(kernels, "MAX_WORKSPACE_BYTES", 30_000)
    scalar_kernel = Kernel([length_scale], outputs, width=8)
    assert (vector_kernel.width, scalar_kernel.width) == (8, 1)
    np.testing.assert_array_equal(vector_kernel(points), scalar_kernel(points))
