"""Performs semantic analysis, which builds a model from a spec and its data."""

from pgmcli.frontend.build import load_model

__all__ = ["load_model"]
