"""Parses YAML into a tree with source locations."""
