"""Warm up NUTS: reach the typical set, select the centring, and adapt each metric and step size."""

import math
from collections.abc import Sequence

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.mcmc.nuts.chain_batch import NUTS_CHAIN_COUNT, AdaptationWindow, ChainBatch
from pgmcli.infer.mcmc.nuts.metric import fit_metric
from pgmcli.infer.mcmc.nuts.trajectory import MAX_TREE_DEPTH, NutsChain

BURN_IN_DRAWS = 8
MAX_BURN_IN_WINDOWS = 60
MIN_RESTART_WINDOWS = 12  # burn-in windows before an outlier chain can be restarted
LOG_DENSITY_TOLERANCE = 20  # between chains, per dimension
INITIAL_WINDOW_DRAWS = 20
MAX_WINDOW_DRAWS = 640
FINAL_WINDOW_DRAWS = 24  # adapts only the step size
SHORT_TRAJECTORY = 6  # leapfrog steps per fourth root of the dimension; a better metric would save few
MIN_TRUNCATION_DIMENSIONS = 30
TRUNCATED_INTEGRATION_TIME = 2.1
GAUSSIAN_STEP_SIZE = 1.3  # step size times the fourth root of the dimension; more implies a near-Gaussian
GAUSSIAN_ACCEPTANCE = 0.7
MAX_AUTOCORRELATION = 0.35


class WindowAdaptation:
    """Windowed adaptation. Chains share only their centring, unless an outlier chain is restarted."""

    def __init__(self, batch: ChainBatch) -> None:
        self.batch = batch
        self.windows: Sequence[AdaptationWindow] = ()  # the latest of each chain
        self._noise_threshold = 2 + 2 * math.sqrt(batch.dimensions)  # random variation of the log density

    def run_burn_in(self) -> None:
        """Run short windows with cheap metric updates while any chain's log density increases."""
        batch, best_log_densities, next_recentring = self.batch, np.full(NUTS_CHAIN_COUNT, -np.inf), 1
        for iteration in range(MAX_BURN_IN_WINDOWS):
            self._sample_window(BURN_IN_DRAWS, min(3 + iteration // 4, 7), 0.7, is_stationary=False)
            self._update_metrics(use_curvature=False)
            log_densities = np.array([w.log_densities[-BURN_IN_DRAWS // 2 :].mean() for w in self.windows])
            improved_mask = log_densities > best_log_densities + self._noise_threshold
            best_log_densities = np.maximum(best_log_densities, log_densities)
            if batch.deadline.expired or not improved_mask.any():
                break
            if iteration >= MIN_RESTART_WINDOWS and not improved_mask[log_densities.argmax()]:
                self._restart_outlier_chains()
            # Draws of a chain far from the typical set would give a centring that is poor for the others.
            chains_agree = np.ptp(log_densities) < LOG_DENSITY_TOLERANCE * batch.dimensions
            if iteration >= next_recentring and chains_agree and self._update_centring():
                next_recentring = iteration + 6
                self._update_metrics(use_curvature=False)
                best_log_densities = np.array([window.log_densities[-1] for window in self.windows])

    def run_initial_window(self, target_acceptance: float, window_multiplier: int) -> None:
        """Run the window that sets the centring. `window_multiplier` scales the length of every window."""
        max_depth = 4 if window_multiplier == 1 else 8
        self._sample_window(INITIAL_WINDOW_DRAWS * window_multiplier, max_depth, target_acceptance)
        self._restart_outlier_chains()
        self._update_centring()
        self._update_metrics()

    def finish_adaptation(self, target_acceptance: float, window_multiplier: int) -> None:
        """Finish adapting the metric, then tune the step size to `target_acceptance` and fix it."""
        can_truncate = window_multiplier == 1 and self.batch.dimensions >= MIN_TRUNCATION_DIMENSIONS
        is_truncated = False
        if can_truncate and self._is_near_gaussian():
            self._try_truncation(2 * INITIAL_WINDOW_DRAWS, target_acceptance)
            self._update_metrics()
            is_truncated = self._try_truncation(FINAL_WINDOW_DRAWS, target_acceptance)
        if not is_truncated:
            self._run_doubling_windows(INITIAL_WINDOW_DRAWS * window_multiplier, target_acceptance)
            if not (can_truncate and self._try_truncation(FINAL_WINDOW_DRAWS, target_acceptance)):
                self._sample_window(FINAL_WINDOW_DRAWS * window_multiplier, MAX_TREE_DEPTH, target_acceptance)
        for chain in self.batch.chains:
            chain.target_acceptance = 0
        self.batch.clear_counts()

    def get_latest_draws(self) -> tuple[Array, Array]:
        """Return the points of the latest window of all chains, and their gradients."""
        return np.vstack([w.points for w in self.windows]), np.vstack([w.gradients for w in self.windows])

    @property
    def _median_log_density(self) -> float:
        return float(np.median([window.log_densities.mean() for window in self.windows]))

    @property
    def _median_step_size(self) -> float:
        return float(np.median([chain.step_size for chain in self.batch.chains]))

    def _is_near_gaussian(self) -> bool:
        return self._median_step_size * self.batch.dimensions**0.25 > GAUSSIAN_STEP_SIZE

    def _run_doubling_windows(self, draw_count: int, target_acceptance: float) -> None:
        """Run doubling windows while the cost per draw decreases or the chains are not stationary."""
        batch, cost = self.batch, math.inf
        for max_depth in (7, 7, 8, 9, MAX_TREE_DEPTH):
            draw_count, previous_median = min(2 * draw_count, MAX_WINDOW_DRAWS), self._median_log_density
            self._sample_window(draw_count, max_depth, target_acceptance)
            leapfrog_steps, speedup, cost = batch.steps_per_draw, cost / batch.step_cost, batch.step_cost
            has_restarted = self._restart_outlier_chains()
            is_drifting = has_restarted or self._median_log_density > previous_median + self._noise_threshold
            if is_drifting:
                self._update_centring()
            self._update_metrics()
            is_improving = leapfrog_steps > SHORT_TRAJECTORY * batch.dimensions**0.25 and speedup > 1.4
            is_saturated = leapfrog_steps > 0.7 * 2**max_depth
            if batch.deadline.expired or not (is_drifting or is_improving or is_saturated):
                break

    def _try_truncation(self, draw_count: int, target_acceptance: float) -> bool:
        """Sample with trajectories truncated before their U-turn, and return whether they mix well.

        In a high-dimensional Gaussian, a U-turn occurs only after half a period, and doubling often extends
        the trajectory to a full period. Draws a third of a period apart are nearly independent.
        """
        step_size = self._median_step_size
        if self._is_near_gaussian():
            step_size, target_acceptance = 1.1 * step_size, GAUSSIAN_ACCEPTANCE
        max_depth = min(MAX_TREE_DEPTH, math.ceil(math.log2(1 + TRUNCATED_INTEGRATION_TIME / step_size)))
        self._sample_window(draw_count, max_depth, target_acceptance)
        return not self.batch.divergence_count and self._has_low_autocorrelation()

    def _has_low_autocorrelation(self) -> bool:
        """Return whether every lag-1 autocorrelation is within sampling error of `MAX_AUTOCORRELATION`."""
        draw_count = sum(len(window.points) for window in self.windows)
        mean = sum(window.points.sum(axis=0) for window in self.windows) / draw_count
        sum_of_squares = sum(np.square(window.points - mean).sum(axis=0) for window in self.windows)
        squared_jumps = sum(np.square(np.diff(window.points, axis=0)).sum(axis=0) for window in self.windows)
        sampling_error = math.sqrt(2 * math.log(self.batch.dimensions) / draw_count)
        return bool(np.all(1 - squared_jumps / (2 * sum_of_squares) < MAX_AUTOCORRELATION + sampling_error))

    def _sample_window(
        self, draw_count: int, max_depth: int, target_acceptance: float, is_stationary: bool = True
    ) -> None:
        if self.batch.deadline.expired:
            draw_count = 2
        for chain in self.batch.chains:
            chain.max_depth, chain.target_acceptance = max_depth, target_acceptance
            chain.is_stationary, chain.reversal_count = is_stationary, 0
        self.windows = ()  # frees their memory first
        self.windows = self.batch.sample_window(draw_count)

    def _update_metrics(self, use_curvature: bool = True) -> None:
        kernel = self.batch.target.get_lane_kernel()
        gradient = (lambda points: kernel(points)[:, 1:]) if use_curvature else None

        def update_metric(chain_and_window: tuple[NutsChain, AdaptationWindow]) -> None:
            chain, window = chain_and_window
            if not self.batch.deadline.expired:
                has_boundary = chain.boundary_count > 0
                metric = fit_metric(chain.metric, window.points, window.gradients, has_boundary, gradient)
                chain.metric = metric.truncate_rank(self.batch.diagonal_leapfrog_cost)

        list(self.batch.mapper(update_metric, zip(self.batch.chains, self.windows, strict=True)))

    def _update_centring(self) -> bool:
        """Transform the latest draws to a better centring, and return whether one was found."""
        batch = self.batch
        late_points = [window.points[len(window.points) // 4 :] for window in self.windows]
        if batch.deadline.expired or (recentred := batch.target.recentre(np.vstack(late_points))) is None:
            return False
        target, points = recentred
        chain_points = np.split(points, np.cumsum([len(block) for block in late_points])[:-1])
        windows = [AdaptationWindow.from_points(target, block) for block in chain_points]
        # The Jacobian cannot explain a large decrease, which implies that rounding moved the points.
        tolerance = LOG_DENSITY_TOLERANCE * batch.dimensions
        lower_bounds = [window.log_densities.min() - tolerance for window in self.windows]
        final_log_densities = [w.log_densities[-1] if len(w.points) else -math.inf for w in windows]
        if np.less(final_log_densities, lower_bounds).any():
            return False
        batch.target, self.windows = target, windows
        for chain, window in zip(batch.chains, windows, strict=True):
            chain.state[:] = window.get_state(-1)
        return True

    def _restart_outlier_chains(self) -> bool:
        """Restart chains in regions of negligible mass from the best chain; return whether any were."""
        chains = self.batch.chains
        log_densities = np.array([window.log_densities.mean() for window in self.windows])
        log_masses = log_densities + [chain.metric.log_volume for chain in chains]
        best_index = int(log_masses.argmax())
        threshold = 30 + 6 * math.sqrt(self.batch.dimensions)
        low_density_mask = log_densities < log_densities[best_index] - threshold
        outlier_indices = np.flatnonzero(low_density_mask & (log_masses < log_masses[best_index] - threshold))
        windows, source = list(self.windows), chains[best_index]
        for index in outlier_indices:
            chain, windows[index] = chains[index], windows[best_index]
            chain.state[:], chain.metric, chain.step_size = source.state, source.metric, source.step_size
        self.windows = windows
        return bool(outlier_indices.size)
