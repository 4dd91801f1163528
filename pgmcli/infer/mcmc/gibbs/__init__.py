"""Gibbs and cluster updates, and annealed importance sampling."""
