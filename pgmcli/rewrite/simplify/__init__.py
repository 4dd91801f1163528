"""Strength reduction and other passes that preserve the density."""
