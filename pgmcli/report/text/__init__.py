"""Formatting of numbers, symbols, LaTeX and explanations."""
