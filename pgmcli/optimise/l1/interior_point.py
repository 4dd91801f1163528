"""Minimises a smooth loss plus the L1 norm of an arbitrary affine map.

Primal-dual Newton steps (Chan, Golub and Mulet 1999) follow the central path of a logarithmic barrier.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.optimise.l1.loss import SmoothLoss
from pgmcli.optimise.l1.problem import L1Penalty, L1Solution
from pgmcli.optimise.l1.proximal import MAX_HESSIAN_SIZE
from pgmcli.optimise.newton import ROUNDOFF
from pgmcli.runtime.deadline import Deadline

MIN_BARRIER = 1e-10  # the maximum error in the log density per L1 term
ACTIVE_TOLERANCE = 1e-6
MAX_BARRIER_STEPS = 400
RIDGE = 1e-15


class InteriorPointSolver:
    def __init__(self, loss: SmoothLoss, penalty: L1Penalty, rng: np.random.Generator, deadline: Deadline):
        self.smooth_loss, self.penalty, self.rng, self.deadline = loss, penalty, rng, deadline
        self.matrix = penalty.matrix
        self._hessian: Array | None = None  # only its diagonal, if the full matrix is too large

    def solve(self, x: Array) -> L1Solution:
        loss, gradient = self.smooth_loss(x)
        residuals = self.penalty(x)
        barrier, duals, converged = max(float(abs(residuals).mean()), 1.0), np.zeros(len(residuals)), False
        for _ in range(MAX_BARRIER_STEPS):
            radii = np.hypot(barrier, residuals)
            slacks = barrier + radii
            barrier_weights = np.maximum(1 - duals * residuals / radii, 0.01 * barrier / radii) / slacks
            rhs = -gradient - self.matrix.T @ (residuals / slacks)
            step = self.factorise_hessian(x, barrier_weights)(rhs)
            decrement, residual_step = float(rhs @ step), self.matrix @ step
            merit = loss + _compute_smoothed_norm(residuals, barrier)
            roundoff = ROUNDOFF * (abs(loss) + abs(residuals).sum())
            for step_length in 0.5 ** np.arange(50):
                new_x, new_residuals = x + step_length * step, residuals + step_length * residual_step
                new_loss, new_gradient = self.smooth_loss(new_x)
                new_merit = new_loss + _compute_smoothed_norm(new_residuals, barrier)
                if new_merit <= merit - 1e-4 * step_length * decrement + roundoff:
                    break
            else:
                break
            newton_duals = residuals / slacks + barrier_weights * residual_step
            duals = np.clip(newton_duals, duals - 0.99 * (1 + duals), duals + 0.99 * (1 - duals))
            x, loss, gradient, residuals = new_x, new_loss, new_gradient, new_residuals
            converged = barrier == MIN_BARRIER and abs(decrement) <= barrier
            if converged or self.deadline.expired:
                break
            if decrement <= 0.1 * len(residuals) * barrier:
                barrier = max(barrier / 8, MIN_BARRIER)
        x = self.penalty.snap_to_breakpoints(x, abs(residuals) < ACTIVE_TOLERANCE)
        return L1Solution(x, duals, converged)

    def factorise_hessian(self, x: Array, barrier_weights: Array) -> Callable[[Array], Array]:
        """Return a linear solver for the loss Hessian plus `matrix.T @ diag(barrier_weights) @ matrix`."""
        from scipy import linalg, sparse
        from scipy.sparse import linalg as iterative

        n, hessian_op = len(x), self.smooth_loss.build_hessian(x)
        if self._hessian is None or not self.smooth_loss.is_quadratic:
            if n <= MAX_HESSIAN_SIZE:
                self._hessian = hessian_op.compute_submatrix(np.arange(n))
            else:
                self._hessian = hessian_op.estimate_diagonal(self.rng)
        if self._dense_matrix is None:
            barrier_hessian = self.matrix.T @ sparse.diags_array(barrier_weights) @ self.matrix
        else:
            scaled_matrix = self._dense_matrix * np.sqrt(barrier_weights)[:, None]
            barrier_hessian = scaled_matrix.T @ scaled_matrix
        if self._hessian.ndim == 2:
            hessian = np.nan_to_num(self._hessian + barrier_hessian)
            scales, ridge = np.where(hessian.diagonal(), abs(hessian.diagonal()), 1), RIDGE
            while True:
                try:
                    factor = linalg.cho_factor(hessian + np.diag(ridge * scales), check_finite=False)
                    return lambda vector: linalg.cho_solve(factor, vector, check_finite=False)
                except linalg.LinAlgError:
                    ridge *= 10
        shift = RIDGE * barrier_hessian.diagonal() + (self._hessian + barrier_hessian.diagonal() == 0)
        approximation = sparse.csc_array(barrier_hessian + sparse.diags_array(self._hessian + shift))
        lu = iterative.splu(approximation, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        probe = self.rng.normal(size=n)
        if np.allclose(hessian_op.matvec(probe), self._hessian * probe, rtol=1e-9, atol=0):
            return lu.solve
        operator = iterative.LinearOperator(
            (n, n), lambda v: hessian_op.matvec(v) + barrier_hessian @ v + shift * v, dtype=float
        )
        preconditioner = iterative.LinearOperator(approximation.shape, lu.solve, dtype=float)
        return lambda vector: iterative.cg(operator, vector, rtol=1e-6, maxiter=200, M=preconditioner)[0]

    @cached_property
    def _dense_matrix(self) -> Array | None:
        """The penalty matrix as a dense array, or None if at most a tenth of its entries are nonzero."""
        return self.matrix.toarray() if 10 * self.matrix.nnz > np.prod(self.matrix.shape) else None


def _compute_smoothed_norm(residuals: Array, barrier: float) -> float:
    slacks = barrier + np.hypot(barrier, residuals)
    return float(np.sum(slacks - barrier * np.log(slacks)))
