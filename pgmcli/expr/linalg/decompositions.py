"""Linear algebra of symmetric matrices over a `row` and a `column` axis. Other axes are batch axes.

Vectors are indexed by `row`. No jitter is added: a matrix that is not positive definite gives NaN. Small
matrices are unrolled by element, so that a matrix per table row remains in a fused loop.
"""

import math
from collections.abc import Sequence

from pgmcli.expr.graph import Axis, Expr, iota, make_size, merge_axes
from pgmcli.expr.linalg import dense
from pgmcli.expr.linalg.structure import get_auxiliary_axis, identity, prove_semidefinite, transpose
from pgmcli.expr.ops.arithmetic import add_all, and_all, is_finite, log, sqrt, square, where
from pgmcli.expr.ops.indexing import reduce_sum, rename_axis, restrict, stack, take
from pgmcli.expr.ops.scan import scan
from pgmcli.expr.ops.special import LOG_2PI, LOG_SQRT_2PI

SEMIDEFINITE_TOLERANCE = 1e-9  # relative to each diagonal element


def is_small(row: Axis) -> bool:
    return row.size <= dense.MAX_UNROLLED_ROWS


def factorise_ldl(matrix: Expr, row: Axis, column: Axis) -> tuple[list[list[Expr]], list[Expr]]:
    """Return L and D with L D L' = `matrix`. Row i of L lists its i elements left of the unit diagonal."""
    lower: list[list[Expr]] = []
    pivots: list[Expr] = []
    for i in range(row.size):
        scaled_row = _substitute_forward(lower, [restrict(matrix, {row: i, column: j}) for j in range(i)])
        lower.append([element / pivot for element, pivot in zip(scaled_row, pivots, strict=True)])
        pivot = restrict(matrix, {row: i, column: i}) - _sum_products(lower[i], scaled_row)
        pivots.append(where(pivot > 0, pivot, math.nan))
    return lower, pivots


def log_determinant(matrix: Expr, row: Axis, column: Axis) -> Expr:
    if is_small(row):
        return add_all(map(log, factorise_ldl(matrix, row, column)[1]))
    upper_factor = dense.factorise_matrix(matrix, row, column)
    return dense.LogDeterminant(*merge_axes([row, column]))(matrix, upper_factor)


def solve_system(matrix: Expr, vector: Expr, row: Axis, column: Axis) -> Expr:
    """Return `matrix`^-1 `vector`. If `vector` is also indexed by `column`, solve for each column."""
    if is_small(row):
        lower, pivots = factorise_ldl(matrix, row, column)
        elements = _substitute_forward(lower, _unstack_vector(vector, row))
        solution = [element / pivot for element, pivot in zip(elements, pivots, strict=True)]
        for i in reversed(range(row.size)):
            solution[i] -= _sum_products([lower_row[i] for lower_row in lower[i + 1 :]], solution[i + 1 :])
        return stack(solution, row)
    rhs_axis, upper_factor = get_auxiliary_axis(column), dense.factorise_matrix(matrix, row, column)
    dense_solution = dense.Solve(row, column)(matrix, rename_axis(vector, column, rhs_axis), upper_factor)
    return rename_axis(dense_solution, rhs_axis, column)


def invert_matrix(matrix: Expr, row: Axis, column: Axis) -> Expr:
    if is_small(row):
        return solve_system(matrix, identity(row, column), row, column)
    return dense.Inverse(*merge_axes([row, column]))(matrix, dense.factorise_matrix(matrix, row, column))


def inverse_quadratic_form(matrix: Expr, vector: Expr, row: Axis, column: Axis) -> Expr:
    """Return v' K^-1 v, where v is `vector` and K is `matrix`."""
    assert column not in vector.axes
    if is_small(row):
        lower, pivots = factorise_ldl(matrix, row, column)
        elements = _substitute_forward(lower, _unstack_vector(vector, row))
        return _sum_products([square(element) for element in elements], [1 / pivot for pivot in pivots])
    upper_factor = dense.factorise_matrix(matrix, row, column)
    return dense.InverseQuadraticForm(row, column)(matrix, vector, upper_factor)


def gaussian_log_density(matrix: Expr, residual: Expr, row: Axis, column: Axis) -> Expr:
    if _should_use_scan(row, column, matrix, residual):
        step_axis, lower = _build_cholesky_scan(matrix, row, column)
        whitened_residual = _solve_by_scan(lower, residual, row, step_axis)
        pivot = take(lower, {row: iota(step_axis)})
        return -reduce_sum(0.5 * square(whitened_residual) + log(pivot) + LOG_SQRT_2PI, [step_axis])
    log_normaliser = log_determinant(matrix, row, column) + LOG_2PI * make_size([row])
    return -0.5 * (inverse_quadratic_form(matrix, residual, row, column) + log_normaliser)


def cholesky(matrix: Expr, row: Axis, column: Axis) -> Expr:
    """Return the lower triangular L with L L' = `matrix`."""
    if is_small(row):
        lower, pivots = factorise_ldl(matrix, row, column)
        rows = [stack([*elements, 1, *[0] * (row.size - 1 - len(elements))], column) for elements in lower]
        return stack(rows, row) * stack(list(map(sqrt, pivots)), column)
    if _should_use_scan(row, column, matrix):
        step_axis, columns = _build_cholesky_scan(matrix, row, column)
        return rename_axis(columns, step_axis, column)
    factor = dense.factorise_matrix(matrix, row, column)
    if merge_axes([row, column])[0] is row:
        factor = transpose(factor, row, column)
    return where(iota(column) <= iota(row), factor, 0)


def solve_triangular(triangle: Expr, vector: Expr, row: Axis, column: Axis, is_upper: bool = False) -> Expr:
    """Return `triangle`^-1 `vector`. The elements of `triangle` outside its triangle must be 0."""
    if is_small(row):
        solution: dict[int, Expr] = {}
        for i in range(row.size)[:: -1 if is_upper else 1]:
            partial_sum = add_all(restrict(triangle, {row: i, column: j}) * x for j, x in solution.items())
            solution[i] = (restrict(vector, {row: i}) - partial_sum) / restrict(triangle, {row: i, column: i})
        return stack([solution[i] for i in range(row.size)], row)
    step_axis = get_auxiliary_axis(column)
    columns = rename_axis(triangle, column, step_axis)
    return rename_axis(_solve_by_scan(columns, vector, row, step_axis, is_upper), step_axis, row)


def compute_matrix_root(matrix: Expr, row: Axis, column: Axis) -> Expr:
    """Return R with R R' = `matrix`, assumed semidefinite up to rounding. It is not differentiable."""
    return dense.MatrixRoot(row, column)(matrix)


def compute_min_eigenvalue(matrix: Expr, row: Axis, column: Axis) -> Expr:
    """Return the smallest eigenvalue of `matrix`. It is not differentiable."""
    return dense.MinEigenvalue(row, column)(matrix)


def is_definite(matrix: Expr, row: Axis, column: Axis) -> Expr:
    if is_small(row):
        return and_all(map(is_finite, factorise_ldl(matrix, row, column)[1]))
    return is_finite(log_determinant(matrix, row, column))


def is_semidefinite(matrix: Expr, row: Axis, column: Axis) -> Expr:
    """Return a condition that `RangeAnalysis` can often fold, which avoids factorising `matrix`."""
    jittered_matrix = where(identity(row, column), matrix * (1 + SEMIDEFINITE_TOLERANCE) + 1e-300, matrix)
    return prove_semidefinite(matrix, row, column) | is_definite(jittered_matrix, row, column)


def _should_use_scan(row: Axis, column: Axis, *operands: Expr) -> bool:
    is_unbatched = all(set(operand.axes) <= {row, column} and not operand.carries for operand in operands)
    is_medium = not is_small(row) and row.size <= dense.MAX_BATCHED_ROWS
    return is_unbatched and operands[0].is_variable and is_medium


def _build_cholesky_scan(matrix: Expr, row: Axis, column: Axis) -> tuple[Axis, Expr]:
    """Return a step axis and the Cholesky factor over it and `row`, eliminating one column per step."""
    step_axis = get_auxiliary_axis(column)

    def extract_column(schur_complement: Expr) -> Expr:
        elements = take(schur_complement, {column: iota(step_axis)})
        pivot = take(elements, {row: iota(step_axis)})
        return where(iota(row) >= iota(step_axis), elements / sqrt(where(pivot > 0, pivot, math.nan)), 0)

    def eliminate_column(schur_complement: Expr) -> list[Expr]:
        elements = extract_column(schur_complement)
        return [schur_complement - elements * rename_axis(elements, row, column)]

    return step_axis, extract_column(scan(step_axis, [matrix], eliminate_column)[0])


def _solve_by_scan(columns: Expr, vector: Expr, row: Axis, step_axis: Axis, reverse: bool = False) -> Expr:
    """Solve for `vector` the triangular system whose `columns` are indexed by `step_axis`."""
    pivot = take(columns, {row: iota(step_axis)})

    def solve_step(residual: Expr) -> Expr:
        return take(residual, {row: iota(step_axis)}) / pivot

    (residuals,) = scan(step_axis, [vector], lambda x: [x - columns * solve_step(x)], reverse)
    return solve_step(residuals)


def _unstack_vector(vector: Expr, row: Axis) -> list[Expr]:
    return [restrict(vector, {row: i}) for i in range(row.size)]


def _sum_products(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return add_all(x * y for x, y in zip(a, b, strict=True))


def _substitute_forward(lower: Sequence[Sequence[Expr]], elements: Sequence[Expr]) -> list[Expr]:
    solution: list[Expr] = []
    for lower_row, element in zip(lower, elements, strict=True):
        solution.append(element - _sum_products(lower_row, solution))
    return solution
