"""Exposes the compiled log density of a model to external samplers."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pgmcli.api.results import UntrustedError
from pgmcli.errors import PYTHON_STYLE, InputError
from pgmcli.expr.graph import Array, get_shape
from pgmcli.failures import Failure
from pgmcli.failures.formatting import format_failures
from pgmcli.infer.checks.quadrature import find_inaccurate_rules
from pgmcli.model import ModelIR
from pgmcli.model.plates import get_plate_axes
from pgmcli.rewrite import make_plan
from pgmcli.target.compiled import CompiledTarget
from pgmcli.target.domain_errors import check_constraints_on_prior
from pgmcli.target.recovery import Recoverer
from pgmcli.target.reported import select_reported_nodes

MAX_START_ATTEMPTS, MIN_START_BATCH_SIZE = 100, 64
Seed = int | np.random.Generator | None


class Density:
    """The unnormalised log posterior on R^d, with Jacobians and after exact marginalisation.

    The last axis of `points` is indexed like `names`; any other axes are batch axes.
    """

    def __init__(self, model: ModelIR, jobs: int) -> None:
        model.require_distributions()
        plan = make_plan(model, use_quadrature=False)  # only the built-in samplers can refine quadrature
        check_constraints_on_prior(plan)
        self._target = CompiledTarget(Recoverer(plan, jobs), [], jobs)
        self.names: tuple[str, ...] = tuple(self._target.coordinate_names)
        self.marginalised: tuple[str, ...] = plan.marginalised_names

    def logp(self, points: ArrayLike) -> Any:
        """Return the log density at `points`: a float for one point, else an array. It is never NaN."""
        flat_points, batch_shape = self._flatten_points(points)
        return self._target.log_density(flat_points).reshape(batch_shape)[()]

    def logp_and_gradient(self, points: ArrayLike) -> tuple[Any, Array]:
        """Return the log density and gradient at `points`. The gradient is undefined at zero density."""
        flat_points, batch_shape = self._flatten_points(points)
        log_densities, gradients = self._target.compute_gradient(flat_points)
        return log_densities.reshape(batch_shape)[()], gradients.reshape(*batch_shape, len(self.names))

    def start(self, count: int, seed: Seed = None) -> Array:
        """Return `[count, coordinate]` draws of nonzero density from the prior or a diffuse surrogate."""
        rng, valid_points = np.random.default_rng(seed), np.empty((0, len(self.names)))
        for _ in range(MAX_START_ATTEMPTS):
            with np.errstate(all="ignore"):
                points = self._target.draw_prior(max(count, MIN_START_BATCH_SIZE), rng)
            points = points[np.isfinite(points).all(axis=1)]
            valid_points = np.concatenate([valid_points, points[np.isfinite(self.logp(points))]])
            if len(valid_points) >= count:
                return valid_points[:count]
        failure = Failure("no_initial_points", value=len(valid_points), threshold=count)
        raise UntrustedError(format_failures([failure], PYTHON_STYLE))

    def nodes(self, points: ArrayLike, seed: Seed = None) -> dict[str, Array]:
        """Return the reported nodes' values at `points`, drawing marginalised nodes conditionally."""
        (flat_points, batch_shape), rng = self._flatten_points(points), np.random.default_rng(seed)
        recoverer, plan = self._target.recoverer, self._target.plan
        nodes = [selection.node for selection in select_reported_nodes(plan.model, plan.ranges)[1]]
        outputs = [(node.expr, get_plate_axes(node.plates)) for node in nodes]
        with np.errstate(all="ignore"):
            if len(flat_points) and (failed_rules := find_inaccurate_rules(recoverer, flat_points, rng)):
                raise UntrustedError(format_failures((rule.failure for rule in failed_rules), PYTHON_STYLE))
            draws = recoverer.draw_outputs(outputs, flat_points, rng)
        shapes = {node.name: (*batch_shape, *get_shape(get_plate_axes(node.plates))) for node in nodes}
        return {name: values.reshape(shapes[name]) for name, values in zip(shapes, draws, strict=True)}

    def _flatten_points(self, points: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        array, dimension = np.asarray(points, dtype=float), len(self.names)
        if array.shape[-1:] != (dimension,):
            requirement = f"the last axis of `points` must have length {dimension:,}"
            raise InputError(f"{requirement}, but `points` has shape {array.shape}")
        batch_shape = array.shape[:-1]
        return array.reshape(int(np.prod(batch_shape)), dimension), batch_shape
