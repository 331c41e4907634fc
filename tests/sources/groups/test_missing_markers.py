"""The error for NaN names the attributes that mark missing values in its source."""

import pickle
import re

import netCDF4
import numpy as np
import pytest
import xarray as xr

import streampca as sp
from tests.sources.groups.netcdf_files import write_variable

STORED = np.arange(60, dtype="i2").reshape(20, 3)


def write_with_value(path, value, row=3, **attrs):
    stored = STORED.copy()
    stored[row, 1] = value
    return write_variable(path, stored, **attrs)


@pytest.mark.parametrize(
    ("value", "attrs", "expected"),
    [
        (
            400,
            {"scale_factor": 0.01, "valid_range": np.int16([-10, 350])},
            "valid_range=[-10, 350] in stored units",
        ),
        (400, {"scale_factor": 0.01, "valid_max": 3.5}, "valid_max=3.5 in unpacked units"),
        (-9, {"fill_value": -9}, "by _FillValue=-9."),
        (-9, {"missing_value": np.int16(-9)}, "missing_value=-9"),
        (-32767, {}, "default fill value -32767"),
    ],
)
def test_error_names_the_markers(tmp_path, value, attrs, expected):
    path = write_with_value(tmp_path / "a.nc", value, **attrs)
    for call in sp.accumulate, sp.pca(STORED, 1).transform:
        with pytest.raises(sp.StreamPCAError, match=f"row 3, .*{re.escape(expected)}") as caught:
            call(path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("row", [3, slice(None)])
@pytest.mark.parametrize("step", [1, -1])
def test_markers_are_those_of_the_source_with_nan(tmp_path, row, step):
    paths = [
        write_variable(tmp_path / "a.nc", STORED + 1, fill_value=-1),
        write_with_value(tmp_path / "b.nc", -9, row, fill_value=-9),
    ]
    with pytest.raises(sp.StreamPCAError, match="b.nc/v has NaN .* by _FillValue=-9\\."):
        sp.accumulate(paths[::step])


def test_markers_of_objects_that_their_library_decodes(tmp_path):
    path = write_with_value(tmp_path / "a.nc", -9, fill_value=-9)
    field = xr.load_dataarray(path)
    with netCDF4.Dataset(path) as dataset:
        for source in dataset["v"], field, iter([field[4:], field[:4]]):
            with pytest.raises(sp.StreamPCAError, match="_FillValue=-9"):
                sp.accumulate(source)
