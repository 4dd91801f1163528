"""Laplace and variational approximations."""
