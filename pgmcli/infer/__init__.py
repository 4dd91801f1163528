"""Inference: the pipeline from a plan to a posterior, and the selection of a method."""
