"""Finds the mode of a model in its declared parameterisation, with a solver chosen by its structure."""
