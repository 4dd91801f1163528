"""Implements the dense Newton, L-BFGS-B and projected Newton solvers."""
