"""Dask arrays and data frames."""
