"""Files of named arrays: HDF5, NetCDF and AnnData."""
