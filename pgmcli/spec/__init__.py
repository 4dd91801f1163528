"""Parses YAML and expression text into typed, frozen records with source locations."""

from pgmcli.spec.expression.parser import parse_expression
from pgmcli.spec.load import load_spec

__all__ = ["load_spec", "parse_expression"]
