"""Builds the content of run.json for a sampling run or a MAP fit."""

import math
import sys
from dataclasses import asdict
from typing import Any

from pgmcli import __version__
from pgmcli.failures.formatting import serialise_failures
from pgmcli.optimise.result import FittedModel
from pgmcli.results.identity import get_data_hashes, hash_spec
from pgmcli.results.record import RunRecord

FORMAT_VERSION = 1
LABEL_RULES_VERSION = 2  # missing if labels were matched and sorted only as text or numbers
LIBRARIES = ("numpy", "scipy", "emcee", "llvmlite")  # libraries that can affect the draws


def build_run_json(record: RunRecord) -> dict[str, Any]:
    posterior, pareto_k = record.posterior, record.posterior.pareto_k
    chain_count, draw_count = get_chain_shape(record)
    seconds = {**posterior.seconds, **record.seconds}
    return {
        "format": FORMAT_VERSION,
        "label_rules": LABEL_RULES_VERSION,
        "title": record.title,
        "status": posterior.status,
        **serialise_failures(posterior.failures),
        "notes": list(posterior.notes),
        "method": posterior.method,
        **({} if pareto_k is None else {"pareto_k": pareto_k if math.isfinite(pareto_k) else None}),
        **({} if posterior.log_z is None else {"log_z": posterior.log_z}),
        **({} if posterior.log_z_error is None else {"log_z_error": posterior.log_z_error}),
        **({"expect": list(map(asdict, posterior.expectations))} if posterior.expectations else {}),
        "seed": int(record.seed),
        "ess": list(record.identity.goals),
        "marginalised": list(posterior.marginalised),
        "dimensions": int(posterior.dimensions),
        "chains": chain_count,
        "draws": draw_count,
        "walkers": int(posterior.walker_count),
        "headline": [name for variable in posterior.primary for name in variable.list_element_names()],
        "seconds": {phase: float(duration) for phase, duration in seconds.items()},
        "hashes": record.identity.compute_hashes(),
        "versions": get_versions(),
    }


def get_chain_shape(record: RunRecord) -> tuple[int, int]:
    """Return the chain count of `record` and its draw count per chain before thinning."""
    variables = record.posterior.primary or record.posterior.secondary
    return max((variable.draws.shape[:2] for variable in variables), default=(0, 0))


def get_versions() -> dict[str, str]:
    """Return the versions of pgm, Python and those `LIBRARIES` that are already imported."""
    library_versions = {name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules}
    return {"pgm": __version__, "python": sys.version.split()[0], **library_versions}


def build_fit_json(estimate: FittedModel) -> dict[str, Any]:
    model = estimate.model
    return {
        "format": FORMAT_VERSION,
        "title": model.title,
        "status": "failed" if estimate.failures else "converged",
        **serialise_failures(estimate.failures),
        "notes": list(estimate.notes),
        "method": "fit",
        "solver": estimate.solver_description,
        "logp": float(estimate.log_density) if math.isfinite(estimate.log_density) else None,
        "seed": int(model.spec.sampler.seed),
        "marginalised": list(estimate.recoverer.plan.marginalised_names),
        "dimensions": estimate.points.shape[1],
        "seconds": {phase: float(duration) for phase, duration in estimate.seconds.items()},
        "hashes": {"spec": hash_spec(model.spec.text), "data": get_data_hashes(model)},
        "versions": get_versions(),
    }
