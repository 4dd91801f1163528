"""Applies conjugate gradients (Hestenes and Stiefel 1952) to a Hessian with a near-unit diagonal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.runtime.deadline import Deadline

MAX_REFINEMENTS = 6
NULL_TOLERANCE = 1e-5  # on a standard normal vector; also the probability of missing a null vector


class NotConvergedError(Exception):
    pass


@dataclass(frozen=True)
class HessianOperator:
    matvec: Callable[[Array], Array]
    size: int
    accuracy: float  # of `matvec`; a smaller curvature is treated as zero
    max_iterations: int
    deadline: Deadline
    preconditioner: Callable[[Array], Array] | None = None

    def solve(self, rhs: Array, rtol: float, atol: float = 0) -> Array:
        from scipy.sparse.linalg import LinearOperator, cg

        def check_deadline(_: Array) -> None:
            if self.deadline.expired:
                raise NotConvergedError

        operator = partial(LinearOperator, (self.size, self.size), dtype=float)
        preconditioner = self.preconditioner and operator(self.preconditioner)
        solver = partial(cg, maxiter=self.max_iterations, M=preconditioner, callback=check_deadline)
        solution, exit_code = solver(operator(self.matvec), rhs, rtol=rtol, atol=atol)
        if exit_code:
            raise NotConvergedError
        return solution

    def find_null_vector(self, rng: np.random.Generator) -> Array | None:
        """Project a random vector onto the null space, and return None if the projection vanishes."""
        vector = rng.standard_normal(self.size)
        for _ in range(MAX_REFINEMENTS):
            norm = float(np.linalg.norm(vector))
            if norm < NULL_TOLERANCE:
                return None
            product = self.matvec(vector)
            if np.linalg.norm(product) <= 10 * self.accuracy * norm:
                return vector
            vector = vector - self.solve(product, 0, self.accuracy * norm)
        raise NotConvergedError
