"""Sparse matrices, in memory and on disk."""
