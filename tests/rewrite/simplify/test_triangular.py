import numpy as np
import pytest

from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Axis, make_data, make_input, toposort
from pgmcli.expr.linalg import decompositions, dense
from pgmcli.expr.linalg.structure import identity
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis
from pgmcli.native.kernel import Kernel
from pgmcli.rewrite.simplify.triangular import pack_cholesky_inputs

ROW, COLUMN = Axis("row", 31), Axis("column", 31)
X = make_data(np.random.default_rng(0).normal(size=ROW.size), [ROW])
A = make_input("a")
WEIGHT = ops.exp(0.1 * A * X)
DIFFERENCES = X - rename_axis(X, ROW, COLUMN)
MATRIX = WEIGHT * rename_axis(WEIGHT, ROW, COLUMN) * ops.exp(-A * DIFFERENCES * DIFFERENCES) + A * identity(
    ROW, COLUMN
)
MATRIX_OPERATIONS = {
    "density": lambda row, column: decompositions.gaussian_log_density(MATRIX, X, ROW, COLUMN),
    "solve": lambda row, column: decompositions.solve_system(MATRIX, rename_axis(X, ROW, row), row, column),
    "inverse": lambda row, column: decompositions.invert_matrix(MATRIX, row, column),
    "cholesky": lambda row, column: decompositions.cholesky(MATRIX, row, column),
}


@pytest.mark.parametrize("axes", [(ROW, COLUMN), (COLUMN, ROW)])
@pytest.mark.parametrize("operation_name", MATRIX_OPERATIONS)
def test_packed_triangle_matches_full_matrix(operation_name, axes):
    result_expr = MATRIX_OPERATIONS[operation_name](*axes)
    full_expr = reduce_sum(result_expr * X, {*result_expr.axes, ROW})
    packed_expr = pack_cholesky_inputs(full_expr)
    assert MATRIX not in toposort([packed_expr])
    assert any(isinstance(node.op, dense.PackedCholesky) for node in toposort([packed_expr]))
    points = np.array([-1.0, 0.5, 1, 2, 3, -2, 0.7, 0.9, 1.5, 4])  # MATRIX is indefinite for A < 0
    (expected,) = evaluate([full_expr], {A: points})
    assert np.isnan(expected).sum() == 2
    np.testing.assert_allclose(evaluate([packed_expr], {A: points})[0], expected, rtol=1e-10)
    np.testing.assert_allclose(Kernel([A], [(packed_expr, ())])(points[:, None])[:, 0], expected, rtol=1e-10)
