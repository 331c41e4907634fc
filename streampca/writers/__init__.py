"""Writers of scores and matrices."""
