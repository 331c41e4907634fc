"""Batches of rows in memory: dense, sparse, on a device, or in a data frame."""
