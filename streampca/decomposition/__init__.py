"""The PCA decomposition and its projection."""
