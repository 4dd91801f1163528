"""Normalises the likelihood for selection effects."""
