"""Compares models by PSIS-LOO and bridge sampling."""
