"""The tables and figures of a MAP estimate."""
