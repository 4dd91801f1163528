"""Finds the mode of a model, and writes its results directory."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pgmcli.api.quadrature import refine_until_accurate
from pgmcli.infer.checks.quadrature import find_inaccurate_rules
from pgmcli.model import ModelIR
from pgmcli.model.quadrature_error import Approximation
from pgmcli.optimise.fit import fit_plan
from pgmcli.optimise.result import FittedModel
from pgmcli.rewrite.plan import plan_fit
from pgmcli.spec.records import list_data_files
from pgmcli.target.domain_errors import check_constraints_on_prior


@dataclass(frozen=True)
class FitOutput:
    map_estimate: FittedModel
    files: Sequence[str] = ()


def fit_model(model: ModelIR, marginalise: Collection[str], out: Path | None, jobs: int) -> FitOutput:
    plan = plan_fit(model, marginalise)
    check_constraints_on_prior(plan)

    def run_fit(refined: ModelIR) -> tuple[FittedModel, list[Approximation]]:
        estimate = fit_plan(plan if refined is model else plan_fit(refined, marginalise), jobs)
        points, rng = estimate.points[:1], np.random.default_rng(0)
        return estimate, find_inaccurate_rules(estimate.recoverer, points, rng) if len(points) else []

    with ExitStack() as stack:
        if out:
            from pgmcli.report.map_estimate.files import FIT_FILES, write_fit_results
            from pgmcli.results import ResultsDirectory

            input_paths = list_data_files(model.spec)
            directory = stack.enter_context(ResultsDirectory(out, FIT_FILES, "fit", input_paths))
        estimate, failed_rules = refine_until_accurate(model, run_fit)
        estimate = replace(estimate, failures=(*estimate.failures, *(rule.failure for rule in failed_rules)))
        if not out:
            return FitOutput(estimate)
        run_json = write_fit_results(estimate, directory.staging_path)
        return FitOutput(estimate, directory.commit(run_json, is_done=not estimate.failures)["files"])
