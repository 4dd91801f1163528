"""The matplotlib figures, one per module."""
