"""Statistics, their states and their merge. No I/O and no Dask."""
