"""Reports the plan, sampler and solver that a spec would use, without sampling."""

from dataclasses import dataclass
from pathlib import Path

from pgmcli.errors import InputError
from pgmcli.frontend import load_model
from pgmcli.infer.pipeline import build_inference_plan, explain_method
from pgmcli.model import ModelIR
from pgmcli.optimise.fit import select_solver
from pgmcli.rewrite import Plan
from pgmcli.rewrite.plan import plan_fit
from pgmcli.spec.records import Overrides


@dataclass(frozen=True)
class Explanation:
    model: ModelIR
    plan: Plan | None = None  # None for a structure-only spec
    sampler: str | None = None
    solver: str | None = None  # the solver that `pgm fit` would use


def explain_spec(spec: Path, overrides: Overrides, jobs: int) -> Explanation:
    model = load_model(spec, overrides)
    if not model.latent_nodes or any(node.kind == "structure" for node in model.declared_nodes):
        return Explanation(model)
    plan = build_inference_plan(model, jobs)
    return Explanation(model, plan, explain_method(plan, jobs), _describe_solver(model, jobs))


def _describe_solver(model: ModelIR, jobs: int) -> str:
    try:
        return select_solver(plan_fit(model), jobs)[1].description
    except InputError as error:
        return f"None: {error.diagnostics[0].format_options().message}."
