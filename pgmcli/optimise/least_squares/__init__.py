"""Solves linear-Gaussian models by direct and iterative least squares."""
