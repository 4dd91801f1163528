"""Recovers all nodes from sampled points by reversing the plan's steps, and draws points from the prior."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from pgmcli.expr.graph import Array, ArrayOp, Axes, Expr, count_elements, find_inputs, merge_axes, toposort
from pgmcli.rewrite import Plan
from pgmcli.rewrite.reparameterise.unobserved import gather_unobserved
from pgmcli.rewrite.step import EliminationStep, JointDraws
from pgmcli.target.draws import compute_thinning_indices
from pgmcli.target.evaluator import BatchEvaluator, find_unfixed_nodes, pack_values, unpack_values

MAX_BATCH_ELEMENTS = 2_000_000  # in the largest array of one batch of draws
MIN_BATCH_SIZE = 4  # fills one SIMD vector

OutputSpec = tuple[Expr, Axes]  # an expression, and the axis order of its flattened elements


class Recoverer:
    checkpointed = ("evaluator",)

    def __init__(self, plan: Plan, jobs: int) -> None:
        self.plan = plan
        self.evaluator = BatchEvaluator(plan.ranges, jobs)
        self._step_indices = {v: index for index, step in enumerate(plan.steps) for v in step.variables}
        self._first_step_cache: dict[Expr, float] = {}

    def draw_batches(
        self, outputs: Sequence[OutputSpec], points: Array, rng: np.random.Generator
    ) -> Iterator[list[Array]]:
        """Yield joint draws of `outputs` for each batch of `points`, indexed `[point, element]`."""
        exprs = [expr for expr, _ in outputs]
        steps, required = self._find_required_steps(exprs)
        transforms = {variable: value for variable, value in self.plan.values.items() if variable in required}
        roots = [*exprs, *(expr for step in steps for expr in step.get_dependencies())]
        sizes = [count_elements(node.axes) for node in find_unfixed_nodes(roots)]
        for step in steps:
            pairs = product(step.variables, step.get_dependencies())
            sizes += [count_elements(merge_axes(variable.axes, expr.axes)) for variable, expr in pairs]
        batch_length = compute_batch_size(max([*sizes, sum(count_elements(axes) for _, axes in outputs)]))
        for start in range(0, len(points), batch_length):
            batch = np.asarray(points[start : start + batch_length], float)
            arrays = self.evaluator(list(transforms.values()), unpack_values(batch, self.plan.free_variables))
            draws = JointDraws({}, len(batch), rng, self.evaluator)
            for (variable, value), array in zip(transforms.items(), arrays, strict=True):
                assert variable is not None
                draws.values[variable] = draws.broadcast_array(array, value.axes, variable.axes)
            for step in reversed(steps):
                step.draw_variables(draws)
            results = zip(self.evaluator(exprs, draws.values), outputs, strict=True)
            yield [draws.broadcast_array(x, e.axes, axes).reshape(len(batch), -1) for x, (e, axes) in results]
        if len(points) > batch_length:
            self.evaluator.release_workspaces()

    def draw_outputs(
        self, outputs: Sequence[OutputSpec], points: Array, rng: np.random.Generator
    ) -> list[Array]:
        results = [np.empty((len(points), count_elements(axes))) for _, axes in outputs]
        start = 0
        for batch in self.draw_batches(outputs, points, rng) if outputs else ():
            for array, chunk in zip(results, batch, strict=True):
                array[start : start + len(chunk)] = chunk
            start += len(batch[0])
        return results

    def draw_latents(self, points: Array, rng: np.random.Generator) -> dict[Expr, Array]:
        """Draw every latent of the model, including the marginalised ones, at `points`."""
        variables = [node.variable for node in self.plan.model.latent_nodes if node.variable is not None]
        draws = self.draw_outputs([(variable, variable.axes) for variable in variables], points, rng)
        return unpack_values(np.hstack(draws), variables)

    def estimate_cost(self, exprs: Sequence[Expr]) -> float:
        """Estimate the nanoseconds per draw of `exprs` from operation counts, never timings."""
        steps, _ = self._find_required_steps(exprs)
        nodes = find_unfixed_nodes([*exprs, *(expr for step in steps for expr in step.get_dependencies())])
        return sum(
            n.op.estimate_cost(n) if isinstance(n.op, ArrayOp) else count_elements(n.axes) / 2 for n in nodes
        )

    def is_marginalised(self, expr: Expr) -> bool:
        """Return whether `expr` depends on a marginalised variable, so a point does not determine it."""
        return self._find_first_step_index(expr) < math.inf

    def get_conditional_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """Return the mean and variance of `expr`, given the variables that remain after its first step."""
        index = self._find_first_step_index(expr)
        return self.plan.steps[int(index)].compute_moments(expr) if index < math.inf else None

    def compute_marginal_moments(self, expr: Expr) -> tuple[Expr, Expr] | None:
        """Return moments given only the point, by the law of total variance, or else conditional moments."""
        moments = conditional = self.get_conditional_moments(expr)
        while moments and self._find_first_step_index(moments[0]) < self._find_first_step_index(moments[1]):
            outer_moments = self.get_conditional_moments(moments[0])
            moments = outer_moments and (outer_moments[0], outer_moments[1] + moments[1])
        return moments if moments and not any(map(self.is_marginalised, moments)) else conditional

    def _find_first_step_index(self, expr: Expr) -> float:
        cache = self._first_step_cache
        for node in toposort([expr], lambda node: node.is_variable and node not in cache):
            if node not in cache:
                args_index = min((cache[arg] for arg in node.args if node.is_variable), default=math.inf)
                cache[node] = self._step_indices.get(node, args_index)
        return cache[expr]

    def _find_required_steps(self, exprs: Sequence[Expr]) -> tuple[list[EliminationStep], set[Expr]]:
        required, steps = set(find_inputs(*exprs)), []
        for step in self.plan.steps:
            if not required.isdisjoint(step.variables):
                steps.append(step)
                required.update(find_inputs(*step.get_dependencies()))
        return steps, required


def compute_batch_size(elements_per_draw: int) -> int:
    batch_size = MAX_BATCH_ELEMENTS // max(elements_per_draw, 1)
    return max(MIN_BATCH_SIZE, batch_size - batch_size % MIN_BATCH_SIZE)


def split_into_batches(draw_count: int, elements_per_draw: int) -> list[slice]:
    batch_size = compute_batch_size(elements_per_draw)
    return [slice(start, min(start + batch_size, draw_count)) for start in range(0, draw_count, batch_size)]


def thin_draws(draws: Array, total_count: int) -> Array:
    """Thin each chain of `draws` (`[chain, draw, ...]`) evenly, to about `total_count` draws in all."""
    chain_count, chain_length = draws.shape[:2]
    return draws[:, compute_thinning_indices(min(chain_length, -(-total_count // chain_count)), chain_length)]


def pool_draws(draws: Array, total_count: int) -> Array:
    """Thin `draws` with `thin_draws` and concatenate the chains into `[draw, ...]`."""
    return np.concatenate(thin_draws(draws, total_count))


class PriorSampler:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        required = {block.node.variable for block in plan.sampled_nodes}
        for node in reversed(plan.model.latent_nodes):
            if node.variable in required:
                required.update(*(find_inputs(*n.dist.get_arguments()) for n in node.cycle or [node]))
        latents = {node.variable: node for node in plan.model.latent_nodes if node.variable is not None}
        self.ancestors = {v: gather_unobserved(node) for v, node in latents.items() if v in required}

    def draw_points(self, draw_count: int, rng: np.random.Generator) -> Array:
        plan, size = self.plan, sum(ancestor.node.size for ancestor in self.ancestors.values())
        batches = [np.empty((0, plan.dimension_count))]
        for batch in split_into_batches(draw_count, size):
            draws = JointDraws({}, batch.stop - batch.start, rng)
            with np.errstate(all="ignore"):
                for variable, unknowns in self.ancestors.items():
                    draws.values[variable] = unknowns.draw_values(draws)
            free_values = {
                block.free_variable: draws.evaluate_exprs([block.inverse], block.free_variable.axes)[0]
                for block in plan.sampled_nodes
            }
            batches.append(pack_values(plan.free_variables, free_values, draws.draw_count))
        return np.concatenate(batches)
