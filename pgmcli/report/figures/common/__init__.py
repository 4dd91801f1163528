"""Plotting utilities shared by the figures."""
