"""Detection and removal of label switching."""
