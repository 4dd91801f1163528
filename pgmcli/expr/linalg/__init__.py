"""Matrix decompositions and structured matrices."""
