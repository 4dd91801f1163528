"""Resolves column names, and converts typed and textual columns to numbers and labels."""
