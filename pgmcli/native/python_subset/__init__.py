"""The compiler for the Python subset in which sampler loops are written."""
