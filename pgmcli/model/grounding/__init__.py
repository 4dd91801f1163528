"""Converts plated terms to ground factor tables, and computes partition functions."""
