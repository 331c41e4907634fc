"""BLAS, factorizations and eigensolvers."""
