"""Descriptions of data: features, grids, row sets, chunk boundaries and the manifest."""
