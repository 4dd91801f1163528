"""Implements the built-in functions of the expression language."""
