"""Detects the dialect and the header of text tables, and parses them."""
