"""Solves large problems whose objective is a smooth loss plus an L1 penalty."""
