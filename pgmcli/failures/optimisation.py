"""Message templates for the failures of `pgm fit`, by code."""

_UNBOUNDED = "there is no mode: the density increases without limit as {parameters}"
_NOT_UNIQUE = "the mode is not unique:"

TEMPLATES: dict[str, str] = {
    "unbounded_funnel": _UNBOUNDED
    + " tends to 0 and `{detail}` tends to its location; try {option:marginalise={detail}}",
    "unbounded_density": _UNBOUNDED
    + " approaches a bound; if that parameter is the scale of other nodes, {option:marginalise} those nodes, "
    "or use a prior that vanishes at the bound",
    "asymptote": "there is no mode: the density increases monotonically along {parameters}; use a proper "
    "prior",
    "infinite_estimate": (
        "there is no mode: the estimate of {parameters} is not finite; use a prior with a bounded density"
    ),
    "flat_or_monotonic": "there is no single mode: the density is flat or monotonic along {parameters}; use "
    "a unimodal prior or a fixed value",
    "singular_hessian": _NOT_UNIQUE
    + " {parameters} can vary without changing the density; add a prior, or remove the redundant parameter",
    "tied_modes": _NOT_UNIQUE + " a mode of equal density differs in {parameters}; try `ordered`",
    "nonzero_gradient": "no mode was found: the density is still increasing in {parameters}",
    "collinear_design": (
        "the columns of {parameters} are too collinear to marginalise (variance inflation factor "
        "{value:.2g}, limit {threshold:.2g}); centre the columns"
    ),
    "fit_timeout": "the fit exceeded the time limit of {threshold:g} seconds; increase `sampler.max_time`",
    "newton_not_converged": "the fit of {parameters} did not converge: there may be no mode",
    "newton_timeout": "the fit of {parameters} did not converge within {threshold:g} s; increase "
    "`sampler.max_time`",
    "least_squares_overflow": "the normal equations for {parameters} overflow or contain non-finite values; "
    "rescale the data",
    "least_squares_not_converged": "the solve for {parameters} did not converge: the problem is "
    "ill-conditioned",
    "least_squares_timeout": (
        "the solve for {parameters} did not converge within {threshold:g} s; increase `sampler.max_time`"
    ),
    "l1_zero_density": "the density is zero at the initial point of the L1 solver, where all nodes are 0",
    "l1_not_converged": "no mode was found for {parameters}: the L1 solver did not converge",
    "l1_timeout": "no mode was found for {parameters} within {threshold:g} s; increase `sampler.max_time`",
    "l1_not_unique": _NOT_UNIQUE + " {parameters} can change without decreasing the density",
    "l1_flat_profile": "no single mode was found for {parameters}: the density is flat or still increasing",
}
