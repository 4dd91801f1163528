"""Implements batched Newton iterations and the mode search, which the samplers also use."""
