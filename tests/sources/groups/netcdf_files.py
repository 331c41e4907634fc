"""Small NetCDF files, written by the netCDF4 library."""

import netCDF4
import numpy as np

import streampca as sp


def write_variable(path, stored, file_format="NETCDF4", fill_value=None, **attrs):
    """Write ``stored`` as the variable v, without packing it."""
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        dims = ("row", "y", "x")[: stored.ndim]
        for dim, size in zip(dims, stored.shape, strict=True):
            dataset.createDimension(dim, size)
        variable = dataset.createVariable("v", stored.dtype, dims, fill_value=fill_value)
        variable.set_auto_maskandscale(False)
        variable[:] = stored
        variable.setncatts(attrs)
    return path


def assert_values_read(source, expected, rtol=1e-12, **options):
    """``source`` gives the moments of the rows of ``expected`` that have no NaN."""
    expected = np.asarray(expected, np.float64).reshape(len(expected), -1)
    expected = expected[~np.isnan(expected).any(axis=1)]
    moments = sp.accumulate(source, missing="drop", **options)
    assert moments.count == len(expected)
    np.testing.assert_allclose(moments.mean, expected.mean(axis=0), rtol=rtol)
    np.testing.assert_allclose(moments.covariance().diagonal(), expected.var(axis=0), rtol=rtol)
