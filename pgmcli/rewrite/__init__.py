"""Lowers a model to a plated factor graph, and eliminates variables from it."""

from pgmcli.rewrite.plan import Plan, make_plan

__all__ = ["Plan", "make_plan"]
