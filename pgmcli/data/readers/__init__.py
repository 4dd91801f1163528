"""Provides one reader for each file format other than delimited text."""
