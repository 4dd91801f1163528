"""Unconstraining transforms and partial centring."""
