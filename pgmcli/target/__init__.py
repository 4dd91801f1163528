"""Exposes a compiled plan as a log density, with initialisation and recovery of marginalised nodes."""
