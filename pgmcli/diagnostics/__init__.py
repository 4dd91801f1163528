"""R-hat, ESS, PSIS and rank tests, as pure functions of arrays."""
