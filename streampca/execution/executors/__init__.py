"""Running partitions on local threads or on a Dask cluster."""
