"""Fused SIMD loops, compiled through llvmlite."""
