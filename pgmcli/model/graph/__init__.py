"""Computes the factorisation of a model, and tests d-separation."""
