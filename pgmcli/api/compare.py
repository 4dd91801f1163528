"""Compares models that were fitted to the same observations."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pgmcli.comparison import marginal_likelihood
from pgmcli.comparison.loo import LooResult, compute_standard_error, cross_validate
from pgmcli.comparison.marginal_likelihood import LogEvidence
from pgmcli.diagnostics.psis import MAX_RELIABLE_K
from pgmcli.errors import InputError, format_names
from pgmcli.expr.evaluate import evaluate_fixed
from pgmcli.expr.graph import Array, Expr, get_shape
from pgmcli.expr.ops.arithmetic import where
from pgmcli.failures import Failure
from pgmcli.failures.formatting import serialise_failures
from pgmcli.infer.checks import quadrature
from pgmcli.infer.log_likelihood import NoScoreError, ObservationGroup, group_observations
from pgmcli.infer.pipeline import build_inference_plan
from pgmcli.model import ModelIR, Node
from pgmcli.model.plates import get_plate_axes
from pgmcli.results.load import LoadedRun, load_run
from pgmcli.rewrite import Plan
from pgmcli.target.recovery import Recoverer, thin_draws

MAX_EVIDENCE_ERROR = 0.2  # above this, the error estimate is itself unreliable


@dataclass
class ModelScores:
    """The scores of one model. An unavailable score is None, and `notes` gives the cause."""

    name: str
    loo: LooResult | None = None
    evidence: LogEvidence | None = None
    elpd_difference: tuple[float, float] | None = None  # from the best model, with its standard error
    failures: list[Failure] = field(default_factory=list)  # why a score is unreliable
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        loo, evidence = self.loo, self.evidence
        difference, difference_error = self.elpd_difference or (None, None)
        return {
            "name": self.name,
            "elpd_loo": loo and loo.elpd,
            "elpd_se": loo and compute_standard_error(loo.pointwise_elpd),
            "elpd_mcse": loo and loo.monte_carlo_error,
            "p_loo": loo and loo.p_loo,
            "elpd_diff": difference,
            "elpd_diff_se": difference_error,
            "log_evidence": evidence and evidence.value,
            "log_evidence_error": evidence and evidence.error,
            "pareto_k": loo and dict(zip(loo.row_names, loo.pareto_k.tolist(), strict=True)),
            "pareto_k_threshold": loo and loo.k_threshold,
            **serialise_failures(self.failures),
            "notes": self.notes,
        }


def compare_models(directories: Sequence[Path], allow_python: bool, jobs: int) -> list[ModelScores]:
    """Return the scores of the results in each of `directories`, in the same order."""
    runs = [load_run(directory, allow_python) for directory in directories]
    names = [directory.name or directory.resolve().name for directory in directories]
    names = names if len(set(names)) == len(names) else list(map(str, directories))
    for name, run in zip(names[1:], runs[1:], strict=True):
        _check_same_observations((names[0], runs[0].model), (name, run.model))
    scores = [_compute_scores(name, run, jobs) for name, run in zip(names, runs, strict=True)]
    signatures = [sorted(map(_compute_row_signature, group_observations(run.model))) for run in runs]
    if loos := {index: entry.loo for index, entry in enumerate(scores) if entry.loo}:
        best_index = max(loos, key=lambda index: loos[index].elpd)
        for index, loo in loos.items():
            if signatures[index] == signatures[best_index]:
                error = compute_standard_error(loo.pointwise_elpd - loos[best_index].pointwise_elpd)
                scores[index].elpd_difference = loo.elpd - loos[best_index].elpd, error
            else:
                scores[index].failures.append(Failure("row_mismatch", detail=names[best_index]))
    return scores


def _check_same_observations(*named_models: tuple[str, ModelIR]) -> None:
    """Raise `InputError` unless both models observe the same values, whatever their node names."""
    names = " and ".join(f"`{name}`" for name, _ in named_models)
    first, second = (_hash_observations(model) for _, model in named_models)
    first_counts, second_counts = (Counter(digest for digest, _ in entries) for entries in (first, second))
    if first_counts != second_counts:
        entries = first + second
        nodes = {node.name: None for digest, node in entries if first_counts[digest] != second_counts[digest]}
        hint = "scores are comparable only for the same observed values, in the same order and units"
        raise InputError(f"{names} were fitted to different observations of {format_names(nodes)}", hint=hint)
    is_discrete = [{digest: node.dist.is_discrete for digest, node in entries} for entries in (first, second)]
    if is_discrete[0] != is_discrete[1]:
        nodes = {node.name: None for digest, node in first if node.dist.is_discrete != is_discrete[1][digest]}
        message = f"one of {names} has discrete observations of {format_names(nodes)}, the other continuous"
        raise InputError(message, hint="a probability cannot be compared with a density")


def _hash_observations(model: ModelIR) -> list[tuple[bytes, Node]]:
    entries = [(_hash_observation(node), node) for rows in group_observations(model) for node in rows.nodes]
    return sorted(entries, key=lambda entry: (entry[0], entry[1].name))


def _hash_observation(node: Node) -> bytes:
    observation, digest = node.observation, hashlib.sha256()
    assert observation
    values = where(observation.missing_mask, 0, observation.values)
    limit_masks = observation.upper_limit_mask, observation.lower_limit_mask
    for expr in (values, observation.missing_mask, *limit_masks, observation.unmodelled_mask):
        digest.update((evaluate_fixed(expr, get_plate_axes(node.plates)) + 0.0).tobytes())  # normalises -0.0
    return digest.digest()


def _compute_row_signature(rows: ObservationGroup) -> tuple[list[bytes], tuple[int, ...]]:
    return sorted(map(_hash_observation, rows.nodes)), get_shape(rows.axes)


def _compute_scores(name: str, run: LoadedRun, jobs: int) -> ModelScores:
    scores = ModelScores(name)
    if run.run_json["status"] == "failed":
        scores.failures.append(Failure("source_run_failed", detail="; ".join(run.run_json["reasons"])))
        return scores
    if run.run_json["status"] == "approximate":
        scores.failures.append(Failure("approximate_draws"))
    rng = np.random.default_rng(run.run_json["seed"])
    plan, draws = _refine_plan(run, jobs, rng)
    try:
        groups = sorted(group_observations(plan.model), key=_compute_row_signature)
        scores.loo = cross_validate(plan.model, groups, draws, jobs)
    except NoScoreError as error:
        scores.notes.append(f"LOO is unavailable: {error}")
    try:
        log_constant = marginal_likelihood.compute_log_normaliser(run.model)
        integral = marginal_likelihood.estimate_log_integral(plan, draws, jobs, rng)
        scores.evidence = LogEvidence(integral.value + log_constant, integral.error)
    except NoScoreError as error:
        scores.notes.append(f"the log evidence is unavailable: {error}")
    scores.failures += _check_scores(run.model, scores.loo, scores.evidence)
    return scores


def _check_scores(model: ModelIR, loo: LooResult | None, evidence: LogEvidence | None) -> Iterator[Failure]:
    if not (loo or evidence):
        yield Failure("no_score")
    if loo and (rows := tuple(loo.unreliable_rows)):
        max_k = float(loo.pareto_k.max())
        code = "loo_influential_rows" if max_k > MAX_RELIABLE_K else "loo_too_few_draws"
        yield Failure(code, rows, max_k, loo.k_threshold, format_names(rows))
    nodes = [node for node in model.random_nodes if node.is_observed]
    names = tuple(node.name for node in nodes if any(bound.is_variable for bound in node.dist.get_bounds()))
    if loo and names:
        yield Failure("loo_variable_bounds", names, detail=format_names(names))
    if evidence and not evidence.error <= MAX_EVIDENCE_ERROR:
        yield Failure("evidence_error", (), evidence.error, MAX_EVIDENCE_ERROR)


def _refine_plan(run: LoadedRun, jobs: int, rng: np.random.Generator) -> tuple[Plan, Mapping[Expr, Array]]:
    """Return a plan whose quadrature is accurate at the draws, and the draws keyed by its variables."""
    plan, draws = build_inference_plan(run.model, jobs), run.draws
    while draws and plan.graph.approximations and not plan.method:
        if not plan.graph.latents.keys() <= draws.keys():
            break
        thinned = {variable: thin_draws(draws[variable], quadrature.CHECKED_POINTS) for variable in draws}
        points = np.concatenate(marginal_likelihood.unconstrain_draws(plan, thinned, jobs, rng))
        failed_rules = quadrature.find_inaccurate_rules(Recoverer(plan, jobs), points, rng)
        if not failed_rules or not (refined_plan := quadrature.refine_plan(plan, failed_rules, jobs)):
            break
        plan, draws = refined_plan, run.rebind_draws(refined_plan.model).draws
    return plan, draws
