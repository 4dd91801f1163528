"""Message templates for the failures of prediction, calibration and model comparison, by code."""

TEMPLATES = {
    "previous_chains_retained": (
        "the output directory retains its previous chains, which have more draws than the failed run"
    ),
    "no_initial_points": (
        "only {value:.0f} prior draws have nonzero density, fewer than {threshold:.0f}; check that the "
        "prior is consistent with the data"
    ),
    "batch_fits_failed": "{detail} fits failed",
    "source_fit_failed": "the fit failed: {detail}",
    # pgm calibrate
    "ranks_not_uniform": "the ranks of {parameters} are not uniform: the posterior tends to be too {detail}",
    "calibration_fits_failed": "{value:,.0f} of {detail}",
    "no_ranked_parameter": "no parameter is ranked: each is subject to label switching, or is observed",
    # pgm compare
    "source_run_failed": "the model's run failed: {detail}",
    "approximate_draws": (
        "the model's draws are from an approximation; rerun the model with {option:method=auto}"
    ),
    "row_mismatch": "the model's observations are grouped into different rows from those of `{detail}`",
    "no_score": "neither the LOO score nor the log evidence is available",
    "loo_influential_rows": "LOO is unreliable: Pareto k is above {threshold:.2g} for {detail}; such a row "
    "is highly influential, so check it or use an outlier model",
    "loo_too_few_draws": (
        "LOO is unreliable: Pareto k is above {threshold:.2g} for {detail}; the threshold depends on the "
        "draw count, so rerun the model with a larger {option:ess}"
    ),
    "loo_variable_bounds": "LOO may be inflated: the bounds of {detail} depend on parameters, and no draw "
    "has the narrower bounds that omitting an extreme row would allow",
    "evidence_error": (
        "the log evidence is unreliable: its standard error is {value:.2g}, above {threshold:g}; rerun the "
        "model with a larger {option:ess}"
    ),
}
