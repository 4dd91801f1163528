import numpy as np
import pytest
from scipy import stats

from pgmcli.expr.analysis.intervals import RangeAnalysis
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate, evaluate_fixed
from pgmcli.expr.graph import Axis, align_axes, make_data, make_input, to_expr
from pgmcli.expr.linalg import decompositions, dense
from pgmcli.expr.linalg.structure import identity, is_symmetric, mark_semidefinite
from pgmcli.expr.ops.arithmetic import exp, where
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis
from pgmcli.native.kernel import Kernel

parametrize_size = pytest.mark.parametrize("size", [1, 3, 9, 26])
# Axes sort by size, so these batch sizes put the batch axis before or after the matrix axes.
parametrize_batch_size = pytest.mark.parametrize("batch_size", [2, 11])


def make_axes(size, batch_size, is_transposed=False):
    row, column = Axis("row", size, True), Axis("column", size, True)
    return Axis("batch", batch_size), *((column, row) if is_transposed else (row, column))


@parametrize_size
@parametrize_batch_size
@pytest.mark.parametrize("is_transposed", [False, True])
def test_decomposition_values_match_numpy(size, batch_size, is_transposed):
    rng = np.random.default_rng(0)
    batch_axis, row, column = all_axes = make_axes(size, batch_size, is_transposed)
    rhs_axis, matrix_axes = Axis("many", 4), (row, column)
    a = rng.normal(size=(batch_size, size, size + 2))
    k, b = a @ a.mT, rng.normal(size=(size, 4))
    matrix, vectors = make_data(k, all_axes), make_data(b, [row, rhs_axis])
    assert_close = np.testing.assert_allclose
    assert_close(
        evaluate_fixed(decompositions.log_determinant(matrix, *matrix_axes)), np.linalg.slogdet(k)[1]
    )
    assert_close(
        evaluate_fixed(
            decompositions.solve_system(matrix, vectors, *matrix_axes), (batch_axis, row, rhs_axis)
        ),
        np.linalg.solve(k, b),
    )
    assert_close(
        evaluate_fixed(decompositions.solve_system(matrix, matrix, *matrix_axes), all_axes),
        [np.eye(size)] * batch_size,
        atol=1e-10,
    )
    assert_close(
        evaluate_fixed(decompositions.invert_matrix(matrix, *matrix_axes), all_axes), np.linalg.inv(k)
    )
    assert_close(
        evaluate_fixed(decompositions.cholesky(matrix, *matrix_axes), all_axes), np.linalg.cholesky(k)
    )
    assert_close(
        evaluate_fixed(
            decompositions.gaussian_log_density(matrix, vectors, *matrix_axes), (batch_axis, rhs_axis)
        ),
        [stats.multivariate_normal(cov=covariance).logpdf(b.T) for covariance in k],
    )


@parametrize_size
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("rank", [0, 2, 12])
def test_semidefinite_square_root_reconstructs_matrix(size, rank, is_transposed):
    all_axes = make_axes(size, 5, is_transposed)
    a = np.random.default_rng(1).normal(size=(5, size, rank))
    matrix = make_data(a @ a.mT, all_axes)
    root = evaluate_fixed(decompositions.compute_matrix_root(matrix, *all_axes[1:]), all_axes)
    np.testing.assert_allclose(root @ root.mT, a @ a.mT, atol=1e-12)
    assert evaluate_fixed(decompositions.is_semidefinite(matrix, *all_axes[1:])).all()


@pytest.mark.parametrize("size", [2, 9])
def test_indefinite_matrix_returns_nan(size):
    _, *matrix_axes = make_axes(size, 1)
    matrix = make_data(np.diag([-1, -1, *[1] * (size - 2)]), matrix_axes)
    assert np.isnan(evaluate_fixed(decompositions.log_determinant(matrix, *matrix_axes)))
    assert np.isnan(evaluate_fixed(decompositions.solve_system(matrix, to_expr(1), *matrix_axes))).all()
    assert not evaluate_fixed(decompositions.is_semidefinite(matrix, *matrix_axes))


MATRIX_FUNCTIONS = {
    "density": decompositions.gaussian_log_density,
    "solve": decompositions.solve_system,
    "solve for a matrix": lambda k, v, *matrix_axes: decompositions.solve_system(k, k * v, *matrix_axes),
    "inverse": lambda k, v, *matrix_axes: decompositions.invert_matrix(k, *matrix_axes),
    "cholesky": lambda k, v, *matrix_axes: decompositions.cholesky(k, *matrix_axes),
    "untaken": lambda k, v, *matrix_axes: where(
        reduce_sum(k, matrix_axes) < 0,
        decompositions.gaussian_log_density(-k, v, *matrix_axes)
        + decompositions.solve_system(-k, v, *matrix_axes),
        v,
    ),
}


@pytest.mark.parametrize(("size", "batch_size"), [(3, 4), (7, 2), (7, 8)])
@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_native_gradients_match_finite_differences(name, size, batch_size):
    rng = np.random.default_rng(2)
    batch_axis, row, column = make_axes(size, batch_size)
    x, noise = make_input("x", [row]), make_input("noise", [batch_axis])
    matrix = exp(-((x - rename_axis(x, row, column)) ** 2)) + where(identity(row, column), exp(noise), 0)
    output = MATRIX_FUNCTIONS[name](matrix, x * make_data([1, -2], [Axis("many", 2)]), row, column)
    weighted_sum = reduce_sum(
        output * make_data(rng.normal(size=[axis.size for axis in output.axes]), output.axes), output.axes
    )
    gradients = build_gradient(weighted_sum, [x, noise])
    kernel = Kernel([x, noise], [(weighted_sum, ()), (gradients[0], x.axes), (gradients[1], noise.axes)])

    def evaluate_reference(points):
        return evaluate([weighted_sum], {x: points[:, :size], noise: points[:, size:]})[0]

    points, steps = rng.normal(size=(6, size + batch_size)), 1e-6 * np.eye(size + batch_size)
    actual = kernel(points)
    np.testing.assert_allclose(actual[:, 0], evaluate_reference(points), rtol=1e-9)
    differences = (evaluate_reference(points[5] + steps) - evaluate_reference(points[5] - steps)) / 2e-6
    np.testing.assert_allclose(actual[5, 1:], differences, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(actual, [kernel(point[None])[0] for point in points])


def test_symmetry_and_semidefiniteness_are_inferred_statically():
    _, row, column = make_axes(9, 1)
    x, a = make_input("x", [row]), make_input("a")
    x_column, eye = rename_axis(x, row, column), identity(row, column)
    kernel = exp(-((x - x_column) ** 2))
    assert is_symmetric(a * kernel + x * x_column + where(eye, x, 0), row, column)
    assert not is_symmetric(kernel * x, row, column)
    assert not is_symmetric(x - x_column, row, column)
    psd_kernel = mark_semidefinite(kernel, to_expr(1), row, column)

    def prove_semidefinite(matrix):
        return RangeAnalysis().fold_condition(decompositions.is_semidefinite(matrix, row, column)).literal

    assert prove_semidefinite(a**2 * psd_kernel + x * x_column + where(eye, exp(x), 0)) == 1
    assert prove_semidefinite(a * psd_kernel) is None
    assert prove_semidefinite(psd_kernel + where(eye, x, 0)) is None


def test_medium_matrix_scan_matches_lapack(monkeypatch):
    row, column = Axis("p", 9), Axis("p", 9)
    x = make_data(np.linspace(0, 5, 9), [row])
    length_scale, vector = make_input("length"), make_input("vector", [row])
    matrix = exp(-abs(x - rename_axis(x, row, column)) / length_scale)
    points = np.random.default_rng(0).uniform(0.5, 2, (5, 10))

    def compute_outputs():
        outputs = [
            decompositions.gaussian_log_density(matrix, vector, row, column),
            decompositions.cholesky(matrix, row, column),
        ]
        outputs += [
            derivative
            for output in outputs
            for derivative in build_gradient(output**2, [length_scale, vector])
        ]
        return Kernel([length_scale, vector], [(output, output.axes) for output in outputs])(points)

    scan_outputs = compute_outputs()
    monkeypatch.setattr(dense, "MAX_BATCHED_ROWS", 0)
    np.testing.assert_allclose(scan_outputs, compute_outputs(), rtol=1e-9, atol=1e-12)


def test_batched_factorisation_matches_per_matrix_factorisation(monkeypatch):
    all_axes = make_axes(9, 7)
    a = np.random.default_rng(3).normal(size=(7, 9, 12))
    matrices = a @ a.mT
    matrices[2], matrices[5, 3, 3] = -matrices[2], np.nan
    x = make_input("x", all_axes)

    def compute_log_determinants():
        return evaluate(
            [decompositions.log_determinant(x, *all_axes[1:])],
            {x: align_axes(matrices[None], all_axes, x.axes)},
        )[0][0]

    batched_result = compute_log_determinants()
    monkeypatch.setattr(dense, "MAX_BATCHED_ROWS", 0)
    np.testing.assert_allclose(batched_result, compute_log_determinants(), rtol=1e-12)
    assert np.flatnonzero(np.isnan(batched_result)).tolist() == [2, 5]
