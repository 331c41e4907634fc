"""The backends for PyTorch and CuPy arrays."""
