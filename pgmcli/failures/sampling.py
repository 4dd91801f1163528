"""Message templates for the failures of sampling and its checks, by code."""

_INCREASE_TIMEOUT = "increase {option:max_time}"
_USE_SAMPLER = "use {option:method=auto}"
_REPARAMETERISE = "reparameterise so that the parameter's scale depends less on other parameters"
_R_HAT = "(R-hat {value:.3f}, above {threshold})"
_SHORTFALL = "for {parameters} is {value:,.0f}, below the minimum of {threshold:,.0f}"
_ZERO_DENSITY = "the model's density is zero at every point evaluated"
_POOR_APPROXIMATION = "the fitted Gaussian is a poor approximation of the posterior"

TEMPLATES: dict[str, str] = {
    # The model.
    "improper": (
        "the posterior is improper: neither the data nor the flat prior constrains {parameters}; use a "
        "proper prior, such as a wide normal, or fix the value"
    ),
    "degenerate": (
        "the posterior is improper or degenerate: its density grows without limit at one value of "
        "{parameters}; if a scale tends to 0 because the model can fit some data exactly, give that scale a "
        "prior that vanishes at 0, such as a lognormal"
    ),
    "zero_density": _ZERO_DENSITY + "; check that the data are in the support of the priors",
    "zero_density_at_node": _ZERO_DENSITY + ". At one such point, {detail}",
    "underflow": (
        "an argument of {parameters} underflows or overflows to NaN where the posterior has mass; write the "
        "argument with `softmax` or `logaddexp`, or narrow the priors"
    ),
    "inaccurate_quadrature": (
        "{detail} changes when the quadrature points are doubled; check that the integrand is smooth and "
        "finite"
    ),
    "non_finite_draws": (
        "some draws of {parameters} are infinite or NaN; check the expression, or remove the node from "
        "`report.parameters`"
    ),
    "nan_outlier_score": "`report.outliers` is NaN for `{detail}` in some draws; check its expression",
    # Unexplored mass.
    "missed_region": (
        "the chains miss part of the posterior, at other values of {parameters}; narrow the prior to the "
        "intended region, or " + _REPARAMETERISE
    ),
    "missed_mode": (
        "{detail} has a second mode far from every draw; model the alternatives with a discrete node, or "
        "give heavy tails to its prior or its likelihood, not both"
    ),
    "missed_tail": (
        "about {value:.2%} of the posterior mass is far outside the range of the draws of {parameters}, so "
        "the parameter's sd is underestimated; narrow its prior, or use {option:method=emcee}"
    ),
    "separated_chains": (
        "the posterior has separate modes, and NUTS cannot move between them; use {option:method=emcee} for "
        "a low-dimensional model, or priors that exclude all modes but one"
    ),
    "divergences": (
        "{value:,} of {detail} trajectories diverged, so the chains may miss part of the posterior, most "
        "likely at extreme values of {parameters}; narrow the prior, or " + _REPARAMETERISE
    ),
    "unreachable_states": (
        "zero-probability configurations make some states of {parameters} unreachable by every chain; use "
        "{option:method=exact}, or a finite penalty instead of a zero or `-inf`"
    ),
    # Convergence.
    "r_hat": "the chains disagree about {parameters} " + _R_HAT,
    "walker_r_hat": "the walkers disagree about {parameters} " + _R_HAT,
    "constant_chains": "the chains disagree about {parameters} (no chain changed state)",
    "low_ess": "the effective sample size " + _SHORTFALL,
    "low_tail_ess": "the tail effective sample size " + _SHORTFALL,
    "short_run": "the run length in autocorrelation times " + _SHORTFALL,
    "drift": "early and late draws of {parameters} differ, by {value:.1f} standard errors",
    "stuck_in_tail": (
        "a walker was stuck in the tail of {parameters}, at one point that contributes {value:.0%} of the "
        "variance"
    ),
    "stuck_walkers": "{value} of the {detail} did not move in the last half of the run",
    "stalled": (
        "a longer run would not converge: the convergence diagnostics stopped improving after {value:,.0f} "
        "draws; use narrower priors, or non-centre each node whose scale is a parameter, as `scale * z` "
        "with `z: normal(0, 1)`"
    ),
    "sampling_timeout": "the run needs more than the time limit of {threshold:g} s; " + _INCREASE_TIMEOUT,
    "undecided_expectation": (
        "{detail}, which is undecided within Monte Carlo error after {threshold:g} s; " + _INCREASE_TIMEOUT
    ),
    # Gaussian approximations.
    "approximation_timeout": "the fit needs more than the time limit of {threshold:g} s; "
    + _INCREASE_TIMEOUT,
    "vi_not_converged": "the variational optimisation did not converge; " + _USE_SAMPLER,
    "no_smooth_mode": (
        "the posterior has no smooth mode for a Laplace approximation: its maximum is at a boundary, a "
        "discontinuity or the neck of a funnel; " + _USE_SAMPLER
    ),
    "uncovered_modes": (
        "the posterior has several modes, and one Gaussian omits about {value:.0%} of its mass, at other "
        "values of {parameters}; " + _USE_SAMPLER
    ),
    "high_pareto_k": _POOR_APPROXIMATION + " (Pareto k is {value:.2f}, above {threshold}); " + _USE_SAMPLER,
    "infinite_pareto_k": _POOR_APPROXIMATION + " (Pareto k is infinite); " + _USE_SAMPLER,
}
