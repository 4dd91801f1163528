"""Implements xoshiro256+ (Blackman and Vigna 2021) in the Python subset, for compiled code."""

import math

import numpy as np

from pgmcli.native.python_subset.types import Ints

MANTISSA_BITS = 52
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
SPACING = 2.0**-MANTISSA_BITS
LOW_45_MASK = (1 << 45) - 1


def seed_state(rng: np.random.Generator) -> Ints:
    """Return the state of a new stream, seeded from `rng`."""
    return rng.integers(1, 1 << 63, 4, dtype=np.int64)


def draw_uniform(state: Ints) -> float:
    """Advance `state`, and return a uniform draw from the open interval (0, 1)."""
    # Only the high bits are added, since NumPy would warn about the overflow that the full sum relies on.
    bits = ((state[0] >> (64 - MANTISSA_BITS)) + (state[3] >> (64 - MANTISSA_BITS))) & MANTISSA_MASK
    shifted_word = state[1] << 17
    state[2] ^= state[0]
    state[3] ^= state[1]
    state[1] ^= state[2]
    state[0] ^= state[3]
    state[2] ^= shifted_word
    state[3] = (state[3] << 45) | ((state[3] >> 19) & LOW_45_MASK)
    return (bits + 0.5) * SPACING


def draw_normal(state: Ints) -> float:
    """Return a standard normal draw by the polar method (Marsaglia and Bray 1964)."""
    while True:
        x, y = 2 * draw_uniform(state) - 1, 2 * draw_uniform(state) - 1
        squared_radius = x * x + y * y
        if squared_radius < 1:
            return x * math.sqrt(-2 * math.log(squared_radius) / squared_radius)
