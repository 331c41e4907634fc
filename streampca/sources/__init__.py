"""Readers that present each data format as a `Source` of row batches. No statistics."""
