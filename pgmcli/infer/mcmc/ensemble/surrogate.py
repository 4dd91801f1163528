"""A cheap surrogate for an expensive low-dimensional density, used only to adapt the proposal.

Log densities are more informative about shape than the importance weights of the same draws. The surrogate
interpolates them with a cubic radial basis and a quadratic tail (Regis and Shoemaker 2007). It is never used
in an acceptance test.
"""

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.ensemble.moves import Population
from pgmcli.optimise.multistart.modes import Mode, invert_factors

MAX_DEFICIT = 25.0  # log densities further below the mode are irrelevant
SMOOTHING = 1e-6


class Surrogate:
    def __init__(self, mode: Mode, evaluations: Population) -> None:
        self._mode, self._whitening_matrix = mode, invert_factors(mode.scale_factor)
        self._knots = self._whiten_points(evaluations.points)
        relevant_knots = self._knots[evaluations.log_densities > mode.log_density - MAX_DEFICIT]
        self._radius = np.linalg.norm(relevant_knots, axis=1).max(initial=1)
        basis, knot_count = self._evaluate_basis(self._knots), len(self._knots)
        system = np.zeros((basis.shape[1],) * 2)
        system[:knot_count], system[knot_count:, :knot_count] = basis, basis[:, knot_count:].T
        system[np.diag_indices(knot_count)] += SMOOTHING
        deficits = np.zeros(len(system))
        deficits[:knot_count] = _saturate_deficits(mode.log_density - evaluations.log_densities)
        self._coefficients = np.linalg.lstsq(system, deficits)[0]

    def log_density(self, points: Array) -> Array:
        whitened = self._whiten_points(points)
        deficits = np.clip(self._evaluate_basis(whitened) @ self._coefficients, -1, 0.999 * MAX_DEFICIT)
        log_densities = self._mode.log_density + MAX_DEFICIT * np.log1p(-deficits / MAX_DEFICIT)
        return np.where(np.linalg.norm(whitened, axis=1) < self._radius, log_densities, -np.inf)

    def _whiten_points(self, points: Array) -> Array:
        return (points - self._mode.mean) @ self._whitening_matrix.T

    def _evaluate_basis(self, whitened: Array) -> Array:
        squared_distances = np.vecdot(whitened, whitened)[:, None] + np.vecdot(self._knots, self._knots)
        squared_distances = np.maximum(squared_distances - 2 * whitened @ self._knots.T, 0)
        linear_terms = np.column_stack([np.ones(len(whitened)), whitened])
        rows, columns = np.triu_indices(linear_terms.shape[1])
        quadratic_terms = linear_terms[:, rows] * linear_terms[:, columns]
        return np.hstack([squared_distances * np.sqrt(squared_distances), quadratic_terms])


def _saturate_deficits(deficits: Array) -> Array:
    """Bound `deficits` by `MAX_DEFICIT`, so that discontinuities cause no ringing in the interpolant."""
    return -MAX_DEFICIT * np.expm1(-deficits / MAX_DEFICIT)
