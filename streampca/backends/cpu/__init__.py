"""Kernels for NumPy arrays, on BLAS and generated code."""
