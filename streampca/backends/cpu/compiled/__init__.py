"""Kernels that are generated with llvmlite, and that release the GIL for a whole block."""
