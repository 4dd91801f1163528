"""Assemble the posterior of every reported node from the chains."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.diagnostics.mcmc import split_into_blocks
from pgmcli.expr.graph import Array, Axes, Axis, Expr, count_elements, get_shape, iota, to_expr
from pgmcli.expr.ops.arithmetic import equal
from pgmcli.infer.chains import Chains
from pgmcli.infer.log_likelihood import RowLikelihood, iter_row_likelihoods
from pgmcli.infer.posterior import Outliers
from pgmcli.labels import format_element_names
from pgmcli.model.plates import get_plate_axes
from pgmcli.target.draws import NodeDraws, compute_discrete_moments
from pgmcli.target.recovery import OutputSpec, Recoverer, thin_draws
from pgmcli.target.reported import MAX_PRIMARY_SIZE, ReportedNode

LARGE_NODE_SIZE = 10_000  # elements; a larger marginalised node stores only `LARGE_NODE_DRAWS` draws
MAX_STORED_ELEMENTS = 1_500_000  # over all stored draws of the secondary nodes
MIN_DRAWS = 400
RECOVERY_NANOSECONDS = 3e8  # cost budget for draws beyond the minimum
MAX_AVERAGED_ELEMENTS = 4_000_000
MIN_AVERAGED_DRAWS, LARGE_NODE_DRAWS = 200, 20
MIN_OUTLIER_DRAWS = 1000  # for an outlier score that has no conditional mean

Moments = tuple[Expr, Expr, Axes]  # conditional mean, conditional variance and their axis order


@dataclass
class PosteriorAssembler:
    recoverer: Recoverer
    chains: Chains
    rng: np.random.Generator

    def assemble_primary(self, primary: Sequence[ReportedNode]) -> tuple[NodeDraws, ...]:
        end_offsets = np.cumsum([reported.size for reported in primary], dtype=int)
        draws = np.split(self.chains.primary_draws, end_offsets[:-1], axis=2)
        pairs = zip(primary, draws, strict=True)
        return self._attach_moments({node: node.to_node_draws(array) for node, array in pairs})

    def assemble_secondary(
        self, primary: Sequence[ReportedNode], all_reported: Sequence[ReportedNode]
    ) -> tuple[tuple[NodeDraws, ...], tuple[NodeDraws, ...]]:
        """Return the draws of the nodes in `all_reported` outside `primary`, and the log likelihoods."""
        drawn = {node for node in all_reported if self.recoverer.is_marginalised(node.output[0])}
        primary_set = set(primary)
        secondary = [node for node in all_reported if node not in primary_set]
        large = [n for n in secondary if n.size > LARGE_NODE_SIZE and (n in drawn or self._has_marginals(n))]
        is_thinned = self.chains.points.shape[1] != self.chains.primary_draws.shape[1]
        unthinned = [n for n in secondary if n.size <= MAX_PRIMARY_SIZE and not (is_thinned or n in drawn)]
        separate = {*large, *unthinned}
        joint = [node for node in secondary if node not in separate]
        if is_thinned or not drawn.isdisjoint(joint):  # redrawn, so that posterior.nc contains joint draws
            joint += [node for node in all_reported if node in primary_set and (is_thinned or node in drawn)]

        likelihoods = list(iter_row_likelihoods(self.recoverer.plan.model, LARGE_NODE_SIZE))
        inputs = list(dict.fromkeys(v for likelihood in likelihoods for v in likelihood.variables))
        outputs = [node.output for node in joint]
        row_outputs = [(likelihood.log_density, likelihood.group.axes) for likelihood in likelihoods]
        draw_count = self._choose_draw_count([*outputs, *row_outputs], MAX_STORED_ELEMENTS, MIN_DRAWS)
        draws = self._recover_draws([*outputs, *((v, v.axes) for v in inputs)], draw_count)
        variables = {node: node.to_node_draws(array) for node, array in zip(joint, draws, strict=False)}
        for nodes, count, moments_only in (unthinned, sys.maxsize, False), (large, LARGE_NODE_DRAWS, True):
            arrays = self._recover_draws([node.output for node in nodes], count)
            for node, array in zip(nodes, arrays, strict=True):
                variables[node] = replace(node.to_node_draws(array), moments_only=moments_only)
        node_draws = self._attach_moments({n: variables[n] for n in all_reported if n in variables})
        input_draws = zip(inputs, draws[len(joint) :], strict=True)
        values = {v: array.reshape(-1, *get_shape(v.axes)) for v, array in input_draws}
        return node_draws, tuple(self._evaluate_likelihood(rows, values, draw_count) for rows in likelihoods)

    def compute_outliers(self, node_draws: Sequence[NodeDraws]) -> Outliers | None:
        model = self.recoverer.plan.model
        if model.outliers is None:
            return None
        expr, plates = model.outliers.expr, model.outliers.plates
        complete = (v for v in node_draws if v.mean is not None and v.flat_indices is None)
        candidates = ((model.nodes[v.name], v.mean) for v in complete)
        score = next((mean for node, mean in candidates if node.expr is expr and node.plates == plates), None)
        if score is None:
            moments = self.recoverer.get_conditional_moments(expr)
            has_mean = moments or not self.recoverer.is_marginalised(expr)
            request = moments[0] if moments else expr, to_expr(0), get_plate_axes(plates)
            min_draws = MIN_AVERAGED_DRAWS if has_mean else MIN_OUTLIER_DRAWS
            ((score, _),) = self._average_moments([request], min_draws)
        labels = plates[0].labels
        if len(plates) > 1:
            labels = [name[1:-1] for name in format_element_names("", [plate.labels for plate in plates])]
        columns = model.read_used_columns(plates[0]) if len(plates) == 1 else {}
        return Outliers(labels, score, model.spec.report.threshold, columns)

    def _choose_draw_count(self, requests: Sequence[OutputSpec], max_elements: int, min_draws: int) -> int:
        cost = 1 + self.recoverer.estimate_cost([expr for expr, _ in requests])
        size = 1 + sum(count_elements(axes) for _, axes in requests)
        return max(min_draws, int(min(RECOVERY_NANOSECONDS / cost, max_elements / size)))

    def _recover_draws(self, requests: Sequence[OutputSpec], draw_count: int) -> list[Array]:
        points = thin_draws(self.chains.points, draw_count)
        arrays = self.recoverer.draw_outputs(requests, _flatten_chains(points), self.rng)
        return [array.reshape(*points.shape[:2], -1) for array in arrays]

    def _evaluate_likelihood(self, rows: RowLikelihood, values: dict[Expr, Array], count: int) -> NodeDraws:
        chain_count, chain_length = thin_draws(self.chains.points[..., :0], count).shape[:2]
        log_likelihood = rows.evaluate(values, chain_count * chain_length, self.recoverer.evaluator.jobs)
        return rows.group.to_node_draws(log_likelihood.reshape(chain_count, chain_length, -1))

    def _attach_moments(self, variables: dict[ReportedNode, NodeDraws]) -> tuple[NodeDraws, ...]:
        """Attach Rao-Blackwellised moments, which reduce Monte Carlo error (Gelfand and Smith 1990)."""
        requests: dict[ReportedNode, Moments] = {}
        for reported, variable in variables.items():
            if self._has_marginals(reported):
                variables[reported] = self._attach_marginals(reported, variable)
            elif moments := self._build_conditional_moments(reported, variable):
                requests[reported] = moments
        averages = self._average_moments(list(requests.values()), MIN_AVERAGED_DRAWS)
        for reported, (mean, variance) in zip(requests, averages, strict=True):
            variable = variables[reported]
            if reported.node.state_labels is None:
                variables[reported] = replace(variable, mean=mean, sd=np.sqrt(variance))
            else:
                variables[reported] = replace(variable, probabilities=mean.reshape(reported.size, -1))
        return tuple(variables.values())

    def _has_marginals(self, reported: ReportedNode) -> bool:
        discrete = self.chains.discrete_posterior
        return discrete is not None and reported.node.variable in discrete.marginals

    def _attach_marginals(self, reported: ReportedNode, variable: NodeDraws) -> NodeDraws:
        assert self.chains.discrete_posterior and reported.node.variable is not None
        probabilities = self.chains.discrete_posterior.marginals[reported.node.variable]
        if reported.flat_indices is not None:
            probabilities = probabilities[reported.flat_indices]
        if variable.states is not None:
            return replace(variable, probabilities=probabilities)
        min_value, _ = self.recoverer.plan.graph.state_ranges[reported.node.variable]
        mean, sd = compute_discrete_moments(probabilities, min_value + np.arange(probabilities.shape[1]))
        return replace(variable, mean=mean, sd=sd)

    def _build_conditional_moments(self, reported: ReportedNode, variable: NodeDraws) -> Moments | None:
        """Return the conditional moments of the node, or of its state indicators if it has labels."""
        state_axes = [Axis("state", len(variable.states))] if variable.states else []
        expr = equal(reported.node.expr, iota(state_axes[0])) if state_axes else reported.node.expr
        moments = self.recoverer.compute_marginal_moments(expr)
        if moments is None and not variable.moments_only:
            return None
        mean, axes = reported.select_elements(moments[0] if moments else expr)
        variance = reported.select_elements(moments[1])[0] if moments and not state_axes else to_expr(0)
        return mean, variance, (*axes, *state_axes)

    def _average_moments(self, moments: Sequence[Moments], min_draws: int) -> list[tuple[Array, Array]]:
        """Return each element's posterior mean and variance, streaming conditional `moments` over draws."""
        if not moments:
            return []
        requests = [(expr, axes) for *exprs, axes in moments for expr in exprs]
        draw_count = self._choose_draw_count(requests, 2 * MAX_AVERAGED_ELEMENTS, min_draws)
        points = _flatten_chains(thin_draws(self.chains.points, draw_count))
        origins: list[Array] = []  # shifting avoids cancellation when the mean is large
        sums = [np.zeros((3, count_elements(axes))) for _, _, axes in moments]
        with np.errstate(all="ignore"):
            for batch in self.recoverer.draw_batches(requests, points, self.rng):
                origins = origins or [np.nan_to_num(means[0], posinf=0, neginf=0) for means in batch[::2]]
                for operands in zip(sums, origins, batch[::2], batch[1::2], strict=True):
                    _accumulate_moments(*operands)
            averages = zip(origins, (running_sums / len(points) for running_sums in sums), strict=True)
            return [
                (origin + shift, np.maximum(mean_square - shift**2, 0) + within_variance)
                for origin, (shift, mean_square, within_variance) in averages
            ]


def _accumulate_moments(sums: Array, origin: Array, means: Array, variances: Array) -> None:
    for block in split_into_blocks(len(origin), len(means)):
        offsets = means[:, block] - origin[block]
        sums[0, block] += offsets.sum(axis=0)
        sums[1, block] += np.einsum("dc,dc->c", offsets, offsets)
        sums[2, block] += variances[:, block].sum(axis=0)


def _flatten_chains(points: Array) -> Array:
    return points.reshape(points.shape[0] * points.shape[1], points.shape[2])
