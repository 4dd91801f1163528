"""Data for the fit figure and fit.csv: an observed node against a covariate, with credible bands."""
