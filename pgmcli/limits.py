"""Defines the size limits above which input is rejected."""

MAX_SPEC_BYTES = 10_000_000
MAX_SPEC_DEPTH = 50
MAX_SPEC_VALUES = 1_000_000
MAX_EXPRESSION_DEPTH = 200
MAX_ELEMENTS = 200_000_000
MAX_PLATES = 24  # per value; NumPy broadcasts over at most 32 axes, and the compiler adds some
MAX_MATRIX_ROWS = 20_000
MAX_TABLE_ENTRIES = 2**28
