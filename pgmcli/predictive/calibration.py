"""Run one replicate of simulation-based calibration (Talts et al. 2018): simulate, fit and rank."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pgmcli.data import ArrayFile
from pgmcli.diagnostics.rank_uniformity import MAX_RANK, compute_ranks
from pgmcli.errors import Diagnostics, InputError
from pgmcli.expr.evaluate import evaluate
from pgmcli.expr.graph import Array, Expr, broadcast_axes, make_data
from pgmcli.expr.ops.arithmetic import add_all
from pgmcli.expr.ops.indexing import reduce_sum
from pgmcli.failures.formatting import format_failures
from pgmcli.frontend.build import build_model
from pgmcli.infer.pipeline import InferenceResult, build_inference_plan, infer_posterior
from pgmcli.model import ModelIR
from pgmcli.model.plates import get_plate_axes
from pgmcli.model.values import DataArray, Labelled, Numeric
from pgmcli.predictive.generative import GenerativeProcess, remove_observation
from pgmcli.predictive.simulation import Simulation, simulate_process
from pgmcli.spec.expression.ast import Name
from pgmcli.spec.records import ReportSpec
from pgmcli.target.draws import compute_thinning_indices
from pgmcli.target.evaluator import unpack_values
from pgmcli.target.reported import select_reported_nodes

CALIBRATION_STREAM = 0x63616C69
TARGET_ESS = 3 * MAX_RANK  # so that the ranked draws are nearly independent
LOG_LIKELIHOOD = "log likelihood"  # detects errors that per-parameter ranks miss (Modrák et al. 2023)

type Values = Mapping[Expr, Array]


@dataclass(frozen=True)
class CalibrationReplicate:
    ranks: Mapping[str, int]
    failure_message: str | None = None  # set if the fit failed, and `ranks` is empty


def run_replicate(process: GenerativeProcess, index: int) -> CalibrationReplicate:
    """Run the calibration replicate `index`. The result depends only on it and the spec's seed."""
    rng = np.random.default_rng([process.model.spec.sampler.seed, CALIBRATION_STREAM, index])
    simulation = simulate_process(process, rng)
    try:
        model = _build_simulated_model(simulation, int(rng.integers(1 << 31)))
        plan = build_inference_plan(model, 1)
        solution = infer_posterior(plan, 1, chains_only=True)
    except InputError as error:
        return CalibrationReplicate({}, error.diagnostics[0].format_options().message)
    if solution.posterior.status == "failed":
        return CalibrationReplicate({}, format_failures(solution.posterior.failures)[0])
    true_values = {}
    for node in solution.recoverer.plan.model.latent_nodes:
        if node.variable is not None:
            values = simulation.evaluate_node(node.name)[None]
            true_values[node.variable] = broadcast_axes(values, get_plate_axes(node.plates), node.axes)
    # Under label switching the fit fixes one labelling, which may differ from that of the true values.
    ranks = _rank_parameters(solution, true_values, rng) if plan.model is model else {}
    if process.observed_nodes:
        ranks[LOG_LIKELIHOOD] = _rank_log_likelihood(solution, true_values, rng)
    return CalibrationReplicate(ranks)


def _build_simulated_model(simulation: Simulation, seed: int) -> ModelIR:
    """Return the model with the observations of `simulation`, bound to reserved names."""
    model = simulation.process.model
    scope, nodes = model.scope.copy(), dict(model.spec.nodes)
    scope.arrays = dict(scope.arrays)
    for node in simulation.process.observed_nodes:
        spec, axes = nodes[node.name], get_plate_axes(node.plates)
        observation = simulation.make_observation(node)
        names = (Name(spec.location, f"{prefix} of {node.name}") for prefix in ("cell", "top", "foot"))
        value_name, upper_name, lower_name = names
        if node.state_labels:
            state_indices = make_data(simulation.evaluate_node(node.name), axes)
            scope.nodes[value_name.name] = Labelled(state_indices, node.plates, node.state_labels)
        else:
            array_file = ArrayFile("the simulated data", observation.values, "")
            data = make_data(observation.values, axes)
            scope.arrays[value_name.name] = DataArray(value_name.name, node.plates, array_file, data)
        scope.nodes[upper_name.name] = Numeric(make_data(observation.upper_limit_mask, axes), node.plates)
        scope.nodes[lower_name.name] = Numeric(make_data(observation.lower_limit_mask, axes), node.plates)
        upper = upper_name if spec.is_upper_limit else None
        lower = lower_name if spec.is_lower_limit else None
        spec = replace(remove_observation(spec, node), observed=value_name, when=spec.when)
        nodes[node.name] = replace(spec, is_upper_limit=upper, is_lower_limit=lower)
    sampler = replace(model.spec.sampler, seed=seed, ess=TARGET_ESS)
    report = ReportSpec(model.spec.report.parameters)
    simulated_spec = replace(model.spec, nodes=nodes, sampler=sampler, report=report, expect=())
    return build_model(simulated_spec, scope, Diagnostics())


def _thin_draws(draws: Array) -> Array:
    """Pool and thin `draws` from `[chain, draw, element]` to `[draw, element]`."""
    pooled_draws = draws.reshape(draws.shape[0] * draws.shape[1], draws.shape[2])
    return pooled_draws[compute_thinning_indices(MAX_RANK, len(pooled_draws))]


def _rank_parameters(result: InferenceResult, true_point: Values, rng: np.random.Generator) -> dict[str, int]:
    plan = result.recoverer.plan
    ranks: dict[str, int] = {}
    primary_parameters = select_reported_nodes(plan.model, plan.ranges)[0]
    for parameter, variable in zip(primary_parameters, result.posterior.primary, strict=True):
        if not parameter.node.is_observed:  # its latent elements differ between replicates
            expr, axes = parameter.output
            true_value = broadcast_axes(evaluate([expr], true_point)[0], expr.axes, axes).ravel()
            element_ranks = compute_ranks(true_value, _thin_draws(variable.draws), rng)
            ranks |= dict(zip(variable.list_element_names(), element_ranks.tolist(), strict=True))
    return ranks


def _rank_log_likelihood(solution: InferenceResult, true_values: Values, rng: np.random.Generator) -> int:
    model = solution.recoverer.plan.model
    terms = (reduce_sum(model.build_log_term(n), n.term_axes) for n in model.random_nodes if n.is_observed)
    log_likelihood, variables = add_all(terms), list(true_values)
    outputs = [(variable, variable.axes) for variable in variables]
    latent_draws = solution.recoverer.draw_outputs(outputs, _thin_draws(solution.points), rng)
    (draws,) = evaluate([log_likelihood], unpack_values(np.concatenate(latent_draws, axis=1), variables))
    (true_value,) = evaluate([log_likelihood], true_values)
    return int(compute_ranks(true_value, np.broadcast_to(draws, MAX_RANK)[:, None], rng)[0])
