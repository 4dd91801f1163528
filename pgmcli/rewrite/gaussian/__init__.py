"""Linear-Gaussian marginalisation: independent, Kalman and dense."""
