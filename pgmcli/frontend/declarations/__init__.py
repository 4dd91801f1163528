"""Analyses the declarations of nodes, observations, factors, recurrences and Markov fields."""
