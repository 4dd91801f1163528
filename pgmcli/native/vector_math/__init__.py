"""SIMD elementary and special functions."""
