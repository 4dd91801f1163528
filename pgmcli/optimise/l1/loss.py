"""Evaluates a smooth loss and its derivatives, using BLAS and FFTs for its large linear maps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmcli.expr import graph
from pgmcli.expr.autodiff import build_gradient
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Expr, count_elements, find_inputs, make_input
from pgmcli.expr.ops.arithmetic import add_all, multiply
from pgmcli.expr.ops.dct import CosineTransform
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.native.kernel import Kernel
from pgmcli.optimise.least_squares.design import compute_slices
from pgmcli.optimise.nonsmooth import match_sum
from pgmcli.optimise.result import Indices
from pgmcli.rewrite.factor_graph import Factor
from pgmcli.rewrite.simplify.sum_factors import build_optimised_sum

MAX_BATCH_ELEMENTS = 2**22


@dataclass(frozen=True)
class MatrixMap:
    matrix: Array  # [coefficient, row]

    def apply_forward(self, batch: Array) -> Array:
        nonzero = np.flatnonzero(batch.any(axis=0))
        if 4 * len(nonzero) < len(self.matrix):
            return batch[:, nonzero] @ self.matrix[nonzero]
        return batch @ self.matrix

    def apply_adjoint(self, batch: Array) -> Array:
        return batch @ self.matrix.T


@dataclass(frozen=True)
class CosineMap:
    op: CosineTransform
    operand: Expr
    jobs: int

    def apply_forward(self, batch: Array) -> Array:
        return self._apply_transform(self.op, batch)

    def apply_adjoint(self, batch: Array) -> Array:
        return self._apply_transform(self.op.inverse_op, batch)

    def _apply_transform(self, op: CosineTransform, batch: Array) -> Array:
        axes = self.operand.axes
        return op.apply(batch.reshape(-1, *graph.get_shape(axes)), axes, self.jobs).reshape(batch.shape)


LinearMap = MatrixMap | CosineMap


def match_cosine_transform(node: Expr, variables: Sequence[Expr]) -> CosineTransform | None:
    """Return the operation of `node` if it is a cosine transform of one of `variables`."""
    if isinstance(node.op, CosineTransform) and node.args[0] in variables and node.axes == node.args[0].axes:
        return node.op
    return None


def _match_linear_map(node: Expr, variables: Sequence[Expr], jobs: int) -> tuple[Expr, LinearMap] | None:
    if op := match_cosine_transform(node, variables):
        return node.args[0], CosineMap(op, node.args[0], jobs)
    if (axes := match_sum(node)) and node.args[0].op is multiply:
        for matrix, source in (node.args[0].args, node.args[0].args[::-1]):
            if matrix.is_fixed and source in variables and source.axes == axes and node.axes:
                weights = evaluate_fixed(matrix, (*axes, *node.axes))
                return source, MatrixMap(weights.reshape(count_elements(axes), -1))
    return None


class SmoothLoss:
    """The negated sum of `factors` as a function of `inner`. The caller assigns `outer_values`."""

    def __init__(self, factors: Sequence[Factor], inner: Sequence[Expr], outer: Sequence[Expr], jobs: int):
        log_terms, self.slices = [factor.log_density for factor in factors], compute_slices([*inner, *outer])
        self.size = sum(count_elements(var.axes) for var in inner)
        self.outer_values = np.zeros(sum(count_elements(var.axes) for var in outer))
        self.linear_maps: list[tuple[Expr, LinearMap]] = []
        map_outputs: dict[Expr, Expr] = {}
        for node in graph.toposort(log_terms, lambda node: node.is_variable):
            if match := _match_linear_map(node, [*inner, *outer], jobs):
                self.linear_maps.append(match)
                map_outputs[node] = make_input("image", node.axes)
        substituted = zip(graph.substitute(log_terms, map_outputs), factors, strict=True)
        self._loss = -build_optimised_sum([Factor(log_term, factor.axes) for log_term, factor in substituted])
        loss_inputs = find_inputs(self._loss)
        direct_inputs = [var for var in (*inner, *outer) if var in loss_inputs]
        self._inputs = [*direct_inputs, *map_outputs.values()]
        self._sources = [*((var, None) for var in direct_inputs), *self.linear_maps]  # one for each input
        self._inner_sources = [(var, linear_map) for var, linear_map in self._sources if var in inner]
        bindings = zip(self._inputs, self._sources, strict=True)
        self._inner_inputs = [var for var, (source, _) in bindings if source in inner]
        self._inner_spans = compute_slices(self._inner_inputs).values()
        self._gradients = build_gradient(self._loss, self._inner_inputs)
        self.is_quadratic = not {*self._inner_inputs} & {*find_inputs(*self._hvp_exprs[1])}

    def __call__(self, x: Array) -> tuple[float, Array]:
        """Return the loss at `x`, which is infinite where the density is zero, and its gradient."""
        results = self._gradient_kernel(self._compute_inputs(x))
        loss, gradient = float(results[0, 0]), self._accumulate_gradients(results[:, 1:])[0]
        return (loss if np.isfinite(loss + gradient.sum()) else np.inf), gradient

    def build_hessian(self, x: Array) -> LossHessian:
        return LossHessian(self, self._compute_inputs(x))

    @property
    def sole_transform(self) -> CosineMap | None:
        """The cosine transform, if the loss depends on the inner coordinates only through it."""
        if len(self._inner_sources) == 1 and isinstance(linear_map := self._inner_sources[0][1], CosineMap):
            return linear_map if count_elements(linear_map.operand.axes) == self.size else None
        return None

    def multiply_hessian(self, inputs: Array, directions: Array) -> Array:
        blocks = self._apply_maps(self._inner_sources, directions)
        rows = np.hstack([np.repeat(inputs, len(directions), axis=0), *blocks])
        return self._accumulate_gradients(self._hvp_kernel(rows))

    @property
    def batch_size(self) -> int:
        return max(1, MAX_BATCH_ELEMENTS // (self._hvp_kernel.input_size + self.size))

    def _compute_inputs(self, x: Array) -> Array:
        point = np.concatenate([x, self.outer_values])[None]
        return np.hstack([point[:, :0], *self._apply_maps(self._sources, point)])

    def _apply_maps(self, sources: Sequence[tuple[Expr, LinearMap | None]], points: Array) -> Iterator[Array]:
        for source, linear_map in sources:
            block = points[:, self.slices[source]]
            yield linear_map.apply_forward(block) if linear_map else block

    def _accumulate_gradients(self, results: Array) -> Array:
        gradients = np.zeros((len(results), self.size))
        for span, (source, linear_map) in zip(self._inner_spans, self._inner_sources, strict=True):
            block = results[:, span]
            gradients[:, self.slices[source]] += linear_map.apply_adjoint(block) if linear_map else block
        return gradients

    @cached_property
    def _gradient_kernel(self) -> Kernel:
        gradients = zip(self._gradients, (var.axes for var in self._inner_inputs), strict=True)
        return Kernel(self._inputs, [(self._loss, ()), *gradients], width=1)

    @cached_property
    def _hvp_exprs(self) -> tuple[list[Expr], list[Expr]]:
        directions = [make_input("direction", var.axes) for var in self._inner_inputs]
        products = (reduce_sum(g * d, d.axes) for g, d in zip(self._gradients, directions, strict=True))
        return directions, build_gradient(add_all(products), self._inner_inputs)

    @cached_property
    def _hvp_kernel(self) -> Kernel:
        directions, products = self._hvp_exprs
        outputs = [(product, var.axes) for product, var in zip(products, self._inner_inputs, strict=True)]
        return Kernel([*self._inputs, *directions], outputs, width=1)


@dataclass(frozen=True)
class LossHessian:
    """The Hessian of a smooth loss at one point, as a matrix-free operator."""

    smooth_loss: SmoothLoss
    inputs: Array

    def matvec(self, direction: Array) -> Array:
        return self.smooth_loss.multiply_hessian(self.inputs, direction[None])[0]

    def compute_submatrix(self, indices: Indices) -> Array:
        rows, batch_size = np.empty((len(indices), len(indices))), self.smooth_loss.batch_size
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            unit_vectors = np.zeros((len(batch), self.smooth_loss.size))
            unit_vectors[np.arange(len(batch)), batch] = 1
            products = self.smooth_loss.multiply_hessian(self.inputs, unit_vectors)
            rows[start : start + batch_size] = products[:, indices]
        return (rows + rows.T) / 2

    def estimate_diagonal(self, rng: np.random.Generator) -> Array:
        """Estimate an equilibrating diagonal from Hessian-vector products (Bradley and Murray 2011)."""
        diagonal, probe_count = np.ones(self.smooth_loss.size), min(12, max(4, self.smooth_loss.batch_size))
        for _ in range(4):
            probes = rng.choice([-1.0, 1.0], (probe_count, len(diagonal))) / np.sqrt(diagonal)
            products = self.smooth_loss.multiply_hessian(self.inputs, probes)
            norms = np.sqrt(np.mean(products**2, axis=0) / diagonal)
            diagonal *= np.where(norms > 0, norms, 1)
        return np.where(norms > 0, diagonal, 0)
