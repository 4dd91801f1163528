"""Barren, conjugate, discrete and numerical marginalisation."""
