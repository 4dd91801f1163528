"""Defines the steps that recover eliminated variables, and the operations that rewrites share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pgmcli.distributions import DrawContext
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Axes, Axis, Expr, broadcast_axes, get_shape, substitute, to_expr
from pgmcli.expr.ops import arithmetic as ops
from pgmcli.expr.ops.indexing import reduce_max

Evaluator = Callable[[Sequence[Expr], Mapping[Expr, Array]], list[Array]]
NoiseSampler = Callable[[DrawContext], Array]


@dataclass(frozen=True)
class JointDraws:
    """A batch of joint draws, to which each recovery step adds its variables."""

    values: dict[Expr, Array]
    draw_count: int
    rng: np.random.Generator
    evaluator: Evaluator = evaluate

    def evaluate_exprs(self, exprs: Sequence[Expr], axes: Axes) -> list[Array]:
        results = zip(self.evaluator(exprs, self.values), exprs, strict=True)
        return [self.broadcast_array(array, expr.axes, axes) for array, expr in results]

    def broadcast_array(self, array: Array, axes: Axes, target_axes: Axes) -> Array:
        shape = (self.draw_count, *get_shape(target_axes))
        return np.broadcast_to(broadcast_axes(array, axes, target_axes), shape)

    def make_draw_context(self, axes: Axes) -> DrawContext:
        return DrawContext(axes, self.values, self.draw_count, self.rng)


class NotApplicable(Exception):
    """A candidate rewrite does not apply. The message is a clause about the variable, after "since"."""


@dataclass
class EliminationStep(ABC):
    variables: tuple[Expr, ...]
    description: str

    @abstractmethod
    def get_dependencies(self) -> Sequence[Expr]:
        """Return expressions that contain every variable that `draw_variables` reads."""

    @abstractmethod
    def draw_variables(self, draws: JointDraws) -> None:
        """Sample `variables` from their exact conditional distribution, and add them to `draws`."""

    def compute_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """Return the conditional mean and variance of `expr`, or None without a closed form."""
        return None

    def compute_modes(self) -> Sequence[Expr] | None:
        """Return the joint conditional mode of `variables`, or None without a closed form."""
        return None


@dataclass
class ReparameterisedStep(EliminationStep):
    """A step whose variables are functions of noise, so that compiled code can sample them."""

    values: Sequence[Expr]
    noise_samplers: Mapping[Expr, NoiseSampler]

    def get_dependencies(self) -> Sequence[Expr]:
        return self.values

    def draw_variables(self, draws: JointDraws) -> None:
        bindings = dict(draws.values)
        for noise, sampler in self.noise_samplers.items():
            bindings[noise] = sampler(DrawContext(noise.axes, bindings, draws.draw_count, draws.rng))
        results = draws.evaluator(self.values, bindings)
        for variable, value, array in zip(self.variables, self.values, results, strict=True):
            draws.values[variable] = draws.broadcast_array(array, value.axes, variable.axes)

    def compute_modes(self) -> Sequence[Expr] | None:
        if any(sampler is not draw_normal for sampler in self.noise_samplers.values()):
            return None
        return substitute(self.values, dict.fromkeys(self.noise_samplers, to_expr(0)))


def draw_normal(context: DrawContext) -> Array:
    return context.rng.standard_normal(context.shape)


def draw_uniform(context: DrawContext) -> Array:
    return context.rng.random(context.shape)


def draw_gumbel(context: DrawContext) -> Array:
    """Draw Gumbel noise; the argmax of log weights plus this noise is a categorical draw."""
    return -np.log(context.rng.standard_exponential(context.shape))


def take_argmax(scores: Expr, values: Expr, axis: Axis, lower_bound: float) -> Expr:
    """Return the element of `values`, all at least `lower_bound`, at the argmax of `scores` along `axis`."""
    return reduce_max(ops.where(ops.equal(scores, reduce_max(scores, [axis])), values, lower_bound), [axis])


def reject_discrete_coupling(variables: Iterable[Expr], discrete_variables: Container[Expr]) -> None:
    """Raise NotApplicable if one of `variables`, which a rewrite would couple, is plated and discrete."""
    if any(variable.axes and variable in discrete_variables for variable in variables):
        raise NotApplicable("eliminating it would couple discrete latents, which are summed out instead")
