"""Accumulate state counts and thinned draws of a field in bounded memory, and check their convergence."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.failures import Failure
from pgmcli.infer.checks.convergence import MAX_COORDINATE_R_HAT
from pgmcli.infer.mcmc.gibbs.sweeps import GibbsChain
from pgmcli.native.python_subset.types import Ints
from pgmcli.target.discrete import DiscreteVariables

MAX_BYTES, MAX_POINTS = 1 << 26, 2000  # over all chains, and per chain
MIN_POINTS = 16
MAX_LENGTH_RATIO = 10.0


class MarginalCounts:
    checkpointed = ("chains", "step_count", "thin_interval", "_snapshots", "_draws", "_next_stored_step")

    def __init__(self, discrete: DiscreteVariables, chains: Sequence[GibbsChain]) -> None:
        self.discrete, self.chains = discrete, chains
        self.step_count = 0
        self._snapshots: list[tuple[int, Ints]] = []  # visit counts, at each doubling of `step_count`
        self._draws: list[tuple[Array, Array]] = []  # points, [chain, coordinate], and their log densities
        self.thin_interval, self._next_stored_step = 1, 0
        for chain in chains:
            chain.visit_counts[:] = 0

    def add_draws(self, points: Array, log_densities: Array, thin: int) -> None:
        """Store an evenly spaced subset of `points`, `[chain, draw, coordinate]`, `thin` steps apart."""
        dtype = self.discrete.storage_dtype
        max_points = np.clip(MAX_BYTES // (points[:, 0].size * dtype.itemsize), MIN_POINTS, MAX_POINTS)
        for index in range(points.shape[1]):
            if self.step_count >= self._next_stored_step:
                self._draws.append((points[:, index].astype(dtype), log_densities[:, index].copy()))
                if len(self._draws) > max_points // 2 * 2:
                    self._draws, self.thin_interval = self._draws[::2], 2 * self.thin_interval
                self._next_stored_step = self.step_count + self.thin_interval
            self.step_count += thin
        if not self._snapshots or self.step_count >= 2 * self._snapshots[-1][0]:
            self._snapshots = [*self._snapshots[-1:], (self.step_count, self._stack_counts())]

    @property
    def points(self) -> Array:
        return np.stack([points for points, _ in self._draws], axis=1)

    @property
    def log_densities(self) -> Array:
        return np.stack([log_densities for _, log_densities in self._draws], axis=1)

    @property
    def probabilities(self) -> Array:
        """The marginal probability of each slot, estimated from every step."""
        return self._stack_counts().mean(axis=0) / self.step_count

    def check_r_hat(self) -> Iterator[Failure]:
        """Check the split R-hat of each state indicator; it is infinite if constant chains differ."""
        split_step, early_counts = min(self._snapshots, key=lambda item: abs(2 * item[0] - self.step_count))
        frequencies = self._stack_counts() / self.step_count
        if split_step < self.step_count:
            late_frequencies = (self._stack_counts() - early_counts) / (self.step_count - split_step)
            frequencies = np.concatenate([early_counts / split_step, late_frequencies])
        between, within = frequencies.var(axis=0, ddof=1), (frequencies * (1 - frequencies)).mean(axis=0)
        ratios = np.divide(between, within, out=np.where(between > 0, math.inf, 0), where=within > 0)
        excess = np.maximum.reduceat(ratios, self.discrete.state_offsets)  # R-hat squared minus 1
        if (length_ratio := excess.max() / (MAX_COORDINATE_R_HAT**2 - 1)) > 1:
            indices = np.argsort(-excess, kind="stable")[: (excess > MAX_COORDINATE_R_HAT**2 - 1).sum()]
            names = tuple(self.discrete.get_element_names(indices.tolist()))
            r_hat = math.sqrt(1 + excess.max())
            code = "r_hat" if r_hat < math.inf else "constant_chains"
            length_ratio = min(length_ratio, MAX_LENGTH_RATIO)
            yield Failure(code, names, r_hat, MAX_COORDINATE_R_HAT, length_ratio=length_ratio)

    def _stack_counts(self) -> Ints:
        return np.stack([chain.visit_counts for chain in self.chains])
