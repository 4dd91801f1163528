"""Calls to black-box Python functions, differentiated by central differences."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.errors import InputError
from pgmcli.expr import graph
from pgmcli.expr.graph import Array, ArrayOp, Axes, Axis, Expr, drop_axes, get_shape, intern_node, merge_axes
from pgmcli.expr.ops.indexing import reduce_sum

CALL_NANOSECONDS, ELEMENT_NANOSECONDS = 20_000, 20  # not measured, to keep results reproducible
RELATIVE_STEP = 6e-6  # the cube root of machine epsilon
MAX_RELATIVE_ERROR = 1e-3  # curvature and rounding error of an accepted step, relative to the difference
ROUNDING_TOLERANCE = 2e-10  # with `MAX_RELATIVE_ERROR`, retains nine digits in a difference

ArrayFunction = Callable[[Sequence[Array]], Array]


@dataclass(frozen=True)
class ExternalCall(ArrayOp):
    """A call of `function` on arrays over `core_axes`, repeated for each point and along other axes."""

    function: ArrayFunction
    core_axes: Axes

    def __call__(self, *args: Expr) -> Expr:
        return intern_node(self, args, merge_axes(self.core_axes, *(arg.axes for arg in args)))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        return self.map_function(self.function, node, arrays, self.core_axes)

    def estimate_cost(self, node: Expr) -> float:
        call_count = graph.count_elements(drop_axes(node.axes, self.core_axes))
        return CALL_NANOSECONDS * call_count + ELEMENT_NANOSECONDS * graph.count_elements(node.axes)

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        cotangent = ExternalVjp(self, arg_index)(*node.args, adjoint)
        return reduce_sum(cotangent, drop_axes(cotangent.axes, node.args[arg_index].axes))

    def is_coupled_along(self, node: Expr, arrays: Sequence[Array], axis: Axis) -> bool:
        """Return whether an element of the result depends on inputs in the opposite half of `axis`."""
        baseline, half_mask = self.evaluate(node, arrays), np.arange(axis.size) < (axis.size + 1) // 2
        for retained_mask in (half_mask, ~half_mask) if axis.size > 1 else ():
            indices = np.where(retained_mask, np.arange(axis.size), retained_mask.argmax())
            perturbed_arrays = [
                array.take(indices, 1 + arg.axes.index(axis)) if axis in arg.axes else array
                for array, arg in zip(arrays, node.args, strict=True)
            ]
            outputs = baseline, self.evaluate(node, perturbed_arrays)
            expected, actual = (x.compress(retained_mask, 1 + node.axes.index(axis)) for x in outputs)
            if not np.allclose(expected, actual, rtol=1e-7, atol=0, equal_nan=True):
                return True
        return False

    def map_function(self, function: ArrayFunction, node: Expr, arrays: Sequence[Array], axes: Axes) -> Array:
        """Call `function`, which maps arrays over `core_axes` to one over `axes`, at each finite point."""
        loop_axes, batch_size = drop_axes(node.axes, self.core_axes), max(map(len, arrays), default=1)
        input_axes, views = (*loop_axes, *self.core_axes), []
        # An overflowed proposal is outside the support, so `function` is not called on it.
        finite_mask = np.ones((batch_size, *get_shape(loop_axes)), bool)
        for array, arg in zip(arrays, node.args, strict=True):
            view = graph.broadcast_axes(array, arg.axes, input_axes)
            views.append(np.broadcast_to(view, (batch_size, *get_shape(input_axes))))
            if not arg.is_fixed:
                finite_mask &= np.isfinite(views[-1]).reshape(*finite_mask.shape, -1).all(axis=-1)
        result = np.full((*finite_mask.shape, *get_shape(axes)), math.nan)
        for index in map(tuple, np.argwhere(finite_mask).tolist()):
            result[index] = function([view[index] for view in views])
        return graph.broadcast_axes(result, (*loop_axes, *axes), node.axes)


@dataclass(frozen=True)
class ExternalVjp(ArrayOp):
    """The vector-Jacobian product of `call` for argument `arg_index`. The adjoint is the last argument."""

    call: ExternalCall
    arg_index: int

    def __call__(self, *args: Expr) -> Expr:
        loop_axes = drop_axes(merge_axes(*(arg.axes for arg in args)), self.call.core_axes)
        return intern_node(self, args, merge_axes(loop_axes, args[self.arg_index].axes))

    def evaluate(self, node: Expr, arrays: Sequence[Array]) -> Array:
        core_axes = self.call.core_axes
        arg_axes = tuple(axis for axis in core_axes if axis in node.axes)
        arg_shape = tuple(axis.size if axis in arg_axes else 1 for axis in core_axes)

        def compute_cotangent(arguments: Sequence[Array]) -> Array:
            differences = _FiniteDifferences(self.call.function, arguments[:-1], self.arg_index)
            return differences.compute_vjp(arguments[-1], arg_shape).reshape(get_shape(arg_axes))

        return self.call.map_function(compute_cotangent, node, arrays, arg_axes)

    def estimate_cost(self, node: Expr) -> float:
        return 8 * self.call.estimate_cost(self.call(*node.args))

    def build_vjp(self, node: Expr, adjoint: Expr, arg_index: int) -> Expr | None:
        message = f"argument {self.arg_index + 1} of a Python function needs an unsupported second derivative"
        raise InputError(message, hint="write the function in `functions` as an expression")


class _FiniteDifferences:
    def __init__(self, function: ArrayFunction, arguments: Sequence[Array], arg_index: int) -> None:
        self.function, self.arguments, self.arg_index = function, arguments, arg_index
        self.x, self.baseline = arguments[arg_index], function(arguments)

    def compute_vjp(self, adjoint: Array, arg_shape: tuple[int, ...]) -> Array:
        """Multiply `adjoint` by the Jacobian. `arg_shape` is the argument's shape before broadcasting."""
        element_count = math.prod(arg_shape)

        def apply_adjoint(derivatives: Array) -> Array:
            return np.where(adjoint == 0, 0, adjoint * derivatives)

        if element_count > 2:
            # Perturbing all elements simultaneously gives equal derivatives in two independent directions
            # only if the Jacobian is diagonal.
            signs = (-1) ** np.arange(element_count)
            direction = (np.random.default_rng(0).uniform(0.5, 1, element_count) * signs).reshape(arg_shape)
            derivatives = self._estimate_derivatives(self.x, np.ones(arg_shape), np.ones(arg_shape))
            random_derivatives = self._estimate_derivatives(self.x, direction, direction)
            tolerance = 1e-8 * np.abs(derivatives).max()
            if np.allclose(derivatives, random_derivatives, rtol=1e-5, atol=tolerance):
                broadcast_dims = tuple(dimension for dimension, size in enumerate(arg_shape) if size == 1)
                return apply_adjoint(derivatives).sum(axis=broadcast_dims)
        columns = (self._differentiate_element(index, arg_shape) for index in range(element_count))
        return np.array([apply_adjoint(column).sum() for column in columns])

    def _differentiate_element(self, flat_index: int, arg_shape: tuple[int, ...]) -> Array:
        x = np.asarray(self.x[np.unravel_index(flat_index, arg_shape) if arg_shape else ()])
        direction = (np.arange(math.prod(arg_shape)) == flat_index).reshape(arg_shape) * 1.0
        return self._estimate_derivatives(x, direction, np.array(1.0))

    def _estimate_derivatives(self, x: Array, direction: Array, step_scale: Array) -> Array:
        """Return each output's derivative along `direction`, using the step of least estimated error."""
        derivatives, errors = np.full(self.x.shape, math.nan), np.full(self.x.shape, math.inf)
        for step_size in _generate_step_sizes(x):
            step = (x + step_size * step_scale) - x  # the exactly representable step
            shift = np.where(direction == 0, 0, step)
            forward, backward = self._call_at(self.x + shift), self._call_at(self.x - shift)
            curvature = np.abs(forward + backward - 2 * self.baseline)
            error = (curvature + ROUNDING_TOLERANCE * np.abs(self.baseline)) / np.abs(forward - backward)
            error = np.where((forward == backward) & (forward == self.baseline), 1, error)
            improved_mask = (error < errors) | np.isnan(derivatives)
            derivatives = np.where(improved_mask, (forward - backward) / (2 * step), derivatives)
            errors = np.where(improved_mask & ~np.isnan(error), error, errors)
            if (errors < MAX_RELATIVE_ERROR).all():
                break
        return derivatives

    def _call_at(self, x: Array) -> Array:
        try:
            return self.function([x if i == self.arg_index else arg for i, arg in enumerate(self.arguments)])
        except InputError:  # a perturbed argument may be outside the function's domain
            return np.full(self.x.shape, math.nan)


def _generate_step_sizes(x: Array) -> Iterator[Array]:
    """Yield several step sizes, since `abs(x)` may not reflect its scale (a date, or a value near 0)."""
    magnitude = np.where(x == 0, 1, np.abs(x))
    yield RELATIVE_STEP * magnitude
    if (magnitude < 0.1).any():
        yield RELATIVE_STEP * np.maximum(magnitude, 1)
    if (magnitude > 10).any():
        for fraction in (1e-3, 1e-6):
            yield RELATIVE_STEP * np.maximum(magnitude * fraction, np.minimum(magnitude, 1))
