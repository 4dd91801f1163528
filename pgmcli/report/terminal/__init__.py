"""Formatting of results for the terminal."""
