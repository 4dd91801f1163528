"""Primitive operations, each with its value, derivative and lowering."""
