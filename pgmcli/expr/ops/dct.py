"""The orthonormal type-II discrete cosine transform (Ahmed, Natarajan and Rao 1974) and its inverse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pgmcli.expr import graph
from pgmcli.expr.graph import Array, ArrayOp, Axes, Expr, count_elements, drop_axes, intern_node, merge_axes
from pgmcli.expr.ops.indexing import reduce_sum

CALL_NANOSECONDS = 15_000


@dataclass(frozen=True)
class CosineTransform(ArrayOp):
    transform_axes: Axes
    is_inverse: bool

    @property
    def inverse_op(self) -> CosineTransform:
        """Return the inverse transform, which is also the adjoint."""
        return CosineTransform(self.transform_axes, not self.is_inverse)

    def __call__(self, *args: Expr) -> Expr:
        (x,) = args
        if x.op == self.inverse_op:
            return x.args[0]
        return intern_node(self, args, merge_axes(x.axes, self.transform_axes))

    def apply(self, array: Array, axes: Axes, worker_count: int = 1) -> Array:
        """Transform `array`, whose trailing dimensions are `axes`."""
        from scipy import fft

        dimensions = [axes.index(axis) - len(axes) for axis in self.transform_axes]
        transform = fft.idctn if self.is_inverse else fft.dctn
        return transform(array, axes=dimensions, norm="ortho", workers=worker_count)

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        return self.apply(graph.broadcast_axes(arrays[0], node.args[0].axes, node.axes), node.axes)

    def estimate_cost(self, node: Expr) -> float:
        pass_count = math.log2(1 + count_elements(self.transform_axes))
        return CALL_NANOSECONDS + 0.7 * count_elements(node.axes) * pass_count

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        return reduce_sum(self.inverse_op(adjoint), drop_axes(node.axes, node.args[0].axes))


def dct(x: Expr, axes: Axes) -> Expr:
    return CosineTransform(merge_axes(axes), is_inverse=False)(x)


def idct(x: Expr, axes: Axes) -> Expr:
    return CosineTransform(merge_axes(axes), is_inverse=True)(x)
