"""Finds the mode of a linear-Gaussian model by least squares, directly or by conjugate gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.optimise.checks import MAX_COVARIANCE_SIZE, NO_SD_NOTE, build_failure
from pgmcli.optimise.least_squares.design import DesignBlock, build_design_block
from pgmcli.optimise.least_squares.residuals import extract_squares
from pgmcli.optimise.newton import compute_diagonal_scales
from pgmcli.optimise.result import ModeSolver, Optimum
from pgmcli.optimise.solvers.conjugate_gradients import MAX_REFINEMENTS, HessianOperator, NotConvergedError
from pgmcli.rewrite import Plan
from pgmcli.runtime.deadline import Deadline
from pgmcli.runtime.threads import open_thread_mapper

MAX_CONDITION = 1e4  # of the scaled design, so that the normal equations retain half the digits
RANK_TOLERANCE = 1e-12  # relative to the largest singular value
MAX_SLICE_ELEMENTS = 5_000_000
MAX_SPARSE_ITERATIONS = 1_000  # beyond this, a sparse factorisation is cheaper
MAX_DESIGN_ITERATIONS = 20_000
GRAM_ACCURACY = 1e-14
STEP_TOLERANCE = 1e-8  # relative to the norm of the solution


def create_solver(plan: Plan, jobs: int) -> ModeSolver | None:
    squares = extract_squares(plan)
    if not squares or not plan.dimension_count:
        return None
    is_direct = plan.dimension_count <= MAX_COVARIANCE_SIZE

    @np.errstate(all="ignore")
    def find_optimum(rng: np.random.Generator, deadline: Deadline) -> Optimum:
        blocks = [build_design_block(square, plan.free_variables, is_direct) for square in squares]
        optimum = _solve_dense(plan, blocks, jobs) if is_direct else _solve_cg(plan, blocks, rng, deadline)
        return optimum if np.isfinite(optimum.point).all() else _build_failed_optimum(plan)

    method = "A direct least-squares solve" if is_direct else "Conjugate gradients"
    return ModeSolver(f"{method}, since the model is Gaussian and linear.", find_optimum)


def _build_failed_optimum(plan: Plan, code: str = "least_squares_overflow", limit: float = np.nan) -> Optimum:
    size = plan.dimension_count
    failure = replace(build_failure(code, plan, np.ones(size)), threshold=limit)
    return Optimum(np.zeros(size), failures=(failure,))


def _compute_gradient(blocks: Sequence[DesignBlock], point: Array) -> Array:
    return -np.sum([block.rmatvec(block.matvec(point) + block.offset) for block in blocks], axis=0)


def _split_rows(block: DesignBlock) -> list[slice]:
    row_count, column_count = block.matrix.shape
    step = max(MAX_SLICE_ELEMENTS // column_count, column_count)
    return [slice(start, start + step) for start in range(0, row_count, step)]


def _compute_gram(block: DesignBlock, jobs: int) -> Array:
    if not isinstance(block.matrix, np.ndarray):
        return block.compute_sparse_gram().toarray()
    is_uniform = (block.scale == block.scale[:1]).all()

    def compute_slice_gram(rows: slice) -> Array:
        submatrix = block.matrix[rows] if is_uniform else block.to_dense(rows)
        return (submatrix.T @ submatrix) * (block.scale[0] ** 2 if is_uniform else 1)

    with open_thread_mapper(jobs) as parallel_map:
        zeros = np.zeros((block.matrix.shape[1],) * 2)
        return sum(parallel_map(compute_slice_gram, _split_rows(block)), zeros)


def _solve_dense(plan: Plan, blocks: Sequence[DesignBlock], jobs: int) -> Optimum:
    """Solve the normal equations by Cholesky factorisation, or use QR if they are ill-conditioned."""
    gram = np.sum([_compute_gram(block, jobs) for block in blocks], axis=0)
    if not np.isfinite(gram).all():
        return _build_failed_optimum(plan)
    scales = 1 / compute_diagonal_scales(gram.diagonal())
    scaled_gram = gram * scales * scales[:, None]
    try:
        inverse_factor = np.linalg.inv(np.linalg.cholesky(scaled_gram, upper=True))
    except np.linalg.LinAlgError:
        return _solve_by_qr(plan, blocks, scales)
    # Each norm bounds an extreme eigenvalue.
    if not np.linalg.norm(scaled_gram, 1) * np.sum(inverse_factor**2) < MAX_CONDITION**2:
        return _solve_by_qr(plan, blocks, scales)
    scale_factor, point = scales[:, None] * inverse_factor, np.zeros(len(scales))
    for _ in range(2):  # iterative refinement restores the digits lost by squaring (Bjorck 1987)
        point += scale_factor @ (_compute_gradient(blocks, point) @ scale_factor)
    return Optimum(point, scale_factor)


def _solve_by_qr(plan: Plan, blocks: Sequence[DesignBlock], scales: Array) -> Optimum:
    """Solve by Householder QR, one slice of rows at a time, and the SVD of the triangular factor."""
    column_count = len(scales)
    r_factor = np.zeros((column_count + 1, column_count + 1))
    for block in blocks:
        for rows in _split_rows(block):
            new_rows = np.column_stack([block.to_dense(rows) * scales, -block.offset[rows]])
            r_factor[:] = np.linalg.qr(np.vstack([new_rows, r_factor]), mode="r")
    if not np.isfinite(r_factor).all():
        return _build_failed_optimum(plan)
    u, singular_values, vt = np.linalg.svd(r_factor[:column_count, :column_count])
    rank_mask = singular_values > RANK_TOLERANCE * singular_values[0]
    scale_factor = scales[:, None] * vt[rank_mask].T / singular_values[rank_mask]
    point = scale_factor @ (r_factor[:column_count, column_count] @ u[:, rank_mask])
    if rank_mask.all():
        return Optimum(point, scale_factor)
    null_vector = np.linalg.norm(vt[~rank_mask], axis=0)
    return Optimum(point, failures=(build_failure("singular_hessian", plan, null_vector),))


def _solve_cg(plan: Plan, blocks: list[DesignBlock], rng: np.random.Generator, deadline: Deadline) -> Optimum:
    from scipy.sparse import diags_array, eye_array, issparse
    from scipy.sparse.linalg import splu

    size = plan.dimension_count
    is_sparse = all(issparse(block.matrix) for block in blocks)
    diagonal = np.sum([block.compute_gram_diagonal(rng) for block in blocks], axis=0)
    if not (np.isfinite(diagonal).all() and all(np.isfinite(block.offset).all() for block in blocks)):
        return _build_failed_optimum(plan)
    scales = 1 / compute_diagonal_scales(diagonal)

    def multiply_gram(vector: Array) -> Array:
        return scales * sum(block.rmatvec(block.matvec(scales * vector)) for block in blocks)

    def refine_solution(hessian_op: HessianOperator) -> Optimum:
        """Apply iterative refinement with exact residuals until the step is below `STEP_TOLERANCE`."""
        null_vector, point = hessian_op.find_null_vector(rng), np.zeros(size)
        for rtol in (1e-11, *[1e-3] * MAX_REFINEMENTS):
            step = hessian_op.solve(scales * _compute_gradient(blocks, scales * point), rtol)
            point += step
            if null_vector is not None:
                failure = build_failure("singular_hessian", plan, null_vector)
                return Optimum(scales * point, failures=(failure,))
            if np.linalg.norm(step) <= STEP_TOLERANCE * np.linalg.norm(point):
                return Optimum(scales * point, notes=(NO_SD_NOTE,))
        raise NotConvergedError

    hessian_op = HessianOperator(multiply_gram, size, GRAM_ACCURACY, MAX_DESIGN_ITERATIONS, deadline)
    try:
        if is_sparse:
            gram: Any = sum(block.compute_sparse_gram() for block in blocks)
            scaled_gram = (diags_array(scales) @ gram @ diags_array(scales)).tocsr()
            hessian_op = replace(hessian_op, max_iterations=MAX_SPARSE_ITERATIONS)
            try:
                return refine_solution(replace(hessian_op, matvec=scaled_gram.dot))
            except NotConvergedError:
                if deadline.expired:
                    raise
                shifted_gram = (scaled_gram + GRAM_ACCURACY * eye_array(size)).tocsc()
                lu = splu(shifted_gram, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
                hessian_op = replace(hessian_op, preconditioner=lu.solve)
        return refine_solution(hessian_op)
    except NotConvergedError:
        if deadline.expired:
            return _build_failed_optimum(plan, "least_squares_timeout", deadline.timeout)
        return _build_failed_optimum(plan, "least_squares_not_converged")
