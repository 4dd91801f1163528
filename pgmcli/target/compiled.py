"""Compiles a plan's log density to native code, and implements the `Target` protocol with it."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, ArrayOp, Axes, Expr, count_elements, toposort
from pgmcli.expr.ops.external import ExternalCall
from pgmcli.native import jit
from pgmcli.native.kernel import Kernel
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.rewrite.simplify.subsample import subsample_factors
from pgmcli.rewrite.simplify.sum_factors import build_optimised_sum
from pgmcli.rewrite.simplify.triangular import pack_cholesky_inputs
from pgmcli.target.centring import recentre_plan
from pgmcli.target.domain_errors import DomainErrorCounter
from pgmcli.target.protocols import CHAIN_LANES, DifferentiableDensity, PrimaryParameter
from pgmcli.target.recovery import PriorSampler, Recoverer
from pgmcli.target.reported import ReportedNode

MAX_LANES, MIN_LOOP_SIZE, MAX_LOOP_OPS = 16, 500, 14  # points per call, elements, and operations
SUBSAMPLING_COST = 20_000  # nanoseconds per point, above which the rows are subsampled


class CompiledDensity:
    def __init__(self, free: Sequence[Expr], factors: Sequence[Factor], jobs: int) -> None:
        self.free, self.jobs = free, jobs
        self.expr = build_optimised_sum(factors)
        self._width = 2 * jit.get_host_width()  # two vectors in flight hide instruction latency

    @cached_property
    def value_kernel(self) -> Kernel:
        """The log density kernel, with more lanes if its loops are long and latency-bound."""
        nodes = toposort([self.expr], lambda node: node.is_variable)
        loops = [node for node in nodes if node.is_variable and count_elements(node.axes) >= MIN_LOOP_SIZE]
        needs_lanes = 0 < len(loops) <= MAX_LOOP_OPS and not any(isinstance(n.op, ArrayOp) for n in loops)
        width = max(self._width, MAX_LANES * needs_lanes)
        return Kernel(self.free, [(pack_cholesky_inputs(self.expr), ())], self.jobs, width)

    @cached_property
    def gradient_kernel(self) -> Kernel:
        return Kernel(self.free, self.gradient_outputs, self.jobs, self._width)

    @cached_property
    def _lane_kernel(self) -> Kernel:
        return Kernel(self.free, self.gradient_outputs, 1, CHAIN_LANES)

    def get_lane_kernel(self) -> Kernel:
        return self._lane_kernel

    @cached_property
    def gradient_outputs(self) -> list[tuple[Expr, Axes]]:
        gradients = zip(build_gradient(self.expr, self.free), (v.axes for v in self.free), strict=True)
        return [(self.expr, ()), *gradients]

    @property
    def cost(self) -> float:
        return self.value_kernel.cost_ns

    @property
    def lanes(self) -> int:
        return self.value_kernel.width

    def log_density(self, points: Array) -> Array:
        return np.fmax(self.value_kernel(points)[:, 0], -math.inf)

    def compute_gradient(self, points: Array) -> tuple[Array, Array]:
        results = self.gradient_kernel(points)
        return np.fmax(results[:, 0], -math.inf), results[:, 1:]


class CompiledTarget(CompiledDensity):
    checkpointed = ("recoverer", "domain_errors")

    def __init__(self, recoverer: Recoverer, primary: Sequence[ReportedNode], jobs: int) -> None:
        self.plan = plan = recoverer.plan
        super().__init__(plan.free_variables, plan.factors, jobs)
        self.recoverer = recoverer
        self._primary_outputs = [entry.output for entry in primary]
        pairs = ((name, node) for node in primary for name in node.list_element_names())
        self.primary_parameters = [PrimaryParameter(name, n.is_discrete, n.is_circular) for name, n in pairs]
        self.improper_mask: list[bool] = []
        self.bounded_mask: list[bool] = []
        for latent in plan.sampled_nodes:
            axes = latent.free_variable.axes
            self.improper_mask += [not latent.node.dist.is_proper] * count_elements(axes)
            self.bounded_mask += map(bool, evaluate_fixed(latent.transformed_mask, axes).flat)
        nodes = toposort([self.expr], lambda node: node.is_variable)
        self.has_foreign_call = any(isinstance(node.op, ExternalCall) for node in nodes)
        self.domain_errors = DomainErrorCounter(plan)
        self._prior_sampler = PriorSampler(plan)
        self._primary_nodes = primary

    @cached_property
    def coordinate_names(self) -> Sequence[str]:
        return [name for block in self.plan.sampled_nodes for name in block.list_element_names()]

    def log_density(self, points: Array) -> Array:
        values = super().log_density(points)
        self.domain_errors.record_points(points, values)
        return values

    def iter_kernels(self, for_mode_search: bool, for_nuts: bool) -> Iterator[Kernel]:
        if for_mode_search:
            yield self.gradient_kernel
        if for_nuts:
            yield self.get_lane_kernel()
        yield self.value_kernel
        if for_mode_search and self._subsampled is not self:
            yield from (self._subsampled.value_kernel, self._subsampled.gradient_kernel)

    def get_subsampled_density(self) -> DifferentiableDensity:
        return self._subsampled

    def draw_primary_values(self, points: Array, rng: np.random.Generator) -> Array:
        draws = self.recoverer.draw_outputs(self._primary_outputs, points, rng)
        return np.concatenate([points[:, :0], *draws], axis=1)

    def draw_prior(self, count: int, rng: np.random.Generator) -> Array:
        return self._prior_sampler.draw_points(count, rng)

    def recentre(self, points: Array) -> tuple[CompiledTarget, Array] | None:
        result = recentre_plan(self.plan, points)
        if result is None:
            return None
        return CompiledTarget(Recoverer(result[0], self.jobs), self._primary_nodes, self.jobs), result[1]

    @cached_property
    def _subsampled(self) -> CompiledDensity:
        factors = subsample_factors(self.plan.factors, self.free) if self.cost > SUBSAMPLING_COST else None
        density = factors and CompiledDensity(self.free, factors, self.jobs)
        return density if density and 3 * density.cost < self.cost else self
