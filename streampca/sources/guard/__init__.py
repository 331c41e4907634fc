"""Applying the fill rule to a Zarr or HDF5 array that Dask or xarray reads for us.

Both read an absent chunk as the fill value. A proxy in place of the stored array checks each region
as it is read, so a region that the object does not use is never refused.
"""
