"""Interval, dependence, affine and breakpoint analyses of expressions."""
