"""Format the status and the convergence diagnostics for report.html."""

from collections.abc import Iterator, Sequence

import numpy as np

from pgmcli.expr.graph import Array
from pgmcli.infer.checks.convergence import MAX_PRIMARY_R_HAT
from pgmcli.infer.summary import Summary
from pgmcli.report.text.formatting import format_rounded
from pgmcli.results.record import RunRecord
from pgmcli.results.run_json import get_chain_shape

R_HAT_NOTE = f"It is 1 at convergence, and must be at most {MAX_PRIMARY_R_HAT}."
PARETO_K_NOTE = "It measures the mismatch with the posterior: above 0.7 the approximation is unreliable."
STATUS_MESSAGES = {
    "converged": (
        "Converged",
        "The sampler passed all convergence checks, so the estimates describe the model's posterior. The "
        "checks do not test goodness of fit.",
    ),
    "exact": ("Exact", "The probabilities were computed exactly, so no convergence check applies."),
    "approximate": ("Approximate", "This is the requested approximation. Confirm the estimates by sampling."),
    "failed": ("Failed: do not trust these numbers", "The run produced no reliable posterior."),
}


def format_diagnostics(run: RunRecord, summaries: Sequence[Summary]) -> Iterator[str]:
    posterior, (chain_count, draw_count) = run.posterior, get_chain_shape(run)
    if posterior.status == "exact":
        yield "The method is variable elimination. Histograms and quantiles come from independent draws."
    elif draw_count:
        yield f"The method is {posterior.method}, with {chain_count:,} chains of {draw_count:,} draws."
    else:
        yield "The run produced no draws."
    if posterior.marginalised:
        yield f"Integrated out before sampling: {', '.join(posterior.marginalised)}."
    if posterior.log_z is not None:
        log_z_error = posterior.log_z_error or 0
        value, error = format_rounded([posterior.log_z, log_z_error], log_z_error)
        yield f"The log of the normalising constant is {value}{f' ± {error}' * bool(posterior.log_z_error)}."
    if posterior.pareto_k is not None:
        yield f"Pareto k is {posterior.pareto_k:.2f}. {PARETO_K_NOTE}"
    elif posterior.status != "exact" and summaries:
        yield from _format_chain_diagnostics(summaries)
    for expectation in posterior.expectations:
        status = {True: "holds", False: "fails", None: "is inconclusive"}[expectation.holds]
        yield f"An expectation {status}: {str(expectation).replace('`', '')}."


def _format_chain_diagnostics(summaries: Sequence[Summary]) -> Iterator[str]:
    names = [name for summary in summaries for name in summary.names]

    def concatenate_column(name: str) -> Array:
        return np.concatenate([getattr(summary, name) for summary in summaries])

    if not np.isnan(r_hat := concatenate_column("r_hat")).all():
        index = int(np.nanargmax(r_hat))
        verb = "agree" if r_hat[index] <= MAX_PRIMARY_R_HAT else "disagree"
        maximum = f"the largest R-hat is {r_hat[index]:.3f}, for {names[index]}"
        yield f"The chains {verb} on the primary parameters: {maximum}. {R_HAT_NOTE}"
    for name, region in (("ess_bulk", "bulk"), ("ess_tail", "tail")):
        if not np.isnan(ess := concatenate_column(name)).all():
            index = int(np.nanargmin(ess))
            yield f"The smallest {region} effective sample size is {ess[index]:,.0f}, for {names[index]}."
    if not np.isnan(mcse := concatenate_column("mcse_mean") / concatenate_column("sd")).all():
        index = int(np.nanargmax(mcse))
        yield f"The Monte Carlo error of a mean is at most {mcse[index]:.1%} of its sd, for {names[index]}."
