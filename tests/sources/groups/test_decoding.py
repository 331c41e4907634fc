"""Missing and packed values, by every route in."""

import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from scipy.io import netcdf_file

import streampca as sp
from tests.helpers import write_zarr
from tests.sources.groups.netcdf_files import assert_values_read, write_variable


def create_values(dtype="f4", marker=None, low=250, high=300):
    """Stored values with ``marker`` in one element, and the same with NaN there."""
    stored = np.random.default_rng(0).uniform(low, high, (40, 3)).astype(dtype)
    expected = stored.astype(np.float64)
    if marker is not None:
        stored[7, 1], expected[7, 1] = marker, np.nan
    return stored, expected


def write_array(directory, storage, stored, **attrs):
    if storage == "zarr":
        attrs = {key: np.asarray(value).tolist() for key, value in attrs.items()}
        write_zarr(directory / "a.zarr", stored, chunks=(16, 2), attributes=attrs)
        return directory / "a.zarr"
    if storage == "hdf5":
        with h5py.File(directory / "a.h5", "w") as file:
            file.create_dataset("v", data=stored).attrs.update(attrs)
        return directory / "a.h5"
    return write_variable(directory / "a.nc", stored, storage, **attrs)


STORAGES = ["zarr", "hdf5", "NETCDF4", "NETCDF3_CLASSIC"]


@pytest.mark.parametrize("seed", range(40))
def test_generated_files_match_the_masked_read_of_netcdf4(tmp_path, seed):
    rng = np.random.default_rng(seed)
    file_format = str(rng.choice(["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_64BIT_OFFSET"]))
    codes = ["i1", "i2", "i4", "f4", "f8"] + ["u1", "u2", "u4", "i8", "u8"] * (
        file_format == "NETCDF4"
    )
    dtype = np.dtype(rng.choice(codes))
    stored = rng.uniform(20, 100, (60, 2, 2)).astype(dtype)
    candidates = {
        "fill_value": dtype.type(50),
        "missing_value": np.array([60, 61][: rng.integers(1, 3)], dtype),
        "scale_factor": rng.choice([0.25, -0.1]),
        "add_offset": 273.15,
        str(rng.choice(["valid_min", "valid_max", "valid_range"])): None,
    }
    bounds = {"valid_min": 22, "valid_max": 98, "valid_range": [22, 98]}
    attrs = {
        key: np.array(bounds[key], dtype) if value is None else value
        for key, value in candidates.items()
        if rng.random() < 0.5
    }
    specials = [50, 60, 61, 21, 22, 98, 99]
    if dtype.itemsize > 1 and "fill_value" not in attrs:
        specials.append(netCDF4.default_fillvals[dtype.str[1:]])
    for index, value in zip(rng.permutation(stored.size), specials, strict=False):
        stored.flat[index] = value
    path = write_variable(tmp_path / "a.nc", stored, file_format, **attrs)
    with netCDF4.Dataset(path) as dataset:
        expected = dataset["v"][:].astype(np.float64).filled(np.nan)
        assert_values_read(dataset["v"], expected)
    assert_values_read(path, expected)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "attrs",
    [
        {"valid_range": [200.0, 350.0]},
        {"valid_min": 200.0},
        {"valid_range": "200, 350"},
        {"nodata": -9999.0},
        {"nodatavals": [-9999.0] * 3},
        {"missing_value": "-9999"},
    ],
    ids=str,
)
def test_attributes_mark_missing_values(tmp_path, storage, attrs):
    stored, expected = create_values(marker=-9999)
    assert_values_read(write_array(tmp_path, storage, stored, **attrs), expected)


@pytest.mark.parametrize("file_format", STORAGES[2:])
def test_default_fill_of_int16_is_missing(tmp_path, file_format):
    stored, expected = create_values("i2", -32767)
    assert_values_read(write_variable(tmp_path / "a.nc", stored, file_format), expected)


def test_bytes_and_plain_hdf5_have_no_default_fill(tmp_path):
    stored, _ = create_values("u1", 255, 0, 200)
    assert_values_read(write_variable(tmp_path / "a.nc", stored), stored)
    stored, _ = create_values("u2", 65535)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("band", data=[1, 2, 3]).make_scale()
        file.create_dataset("v", data=stored).dims[1].attach_scale(file["band"])
    assert_values_read(tmp_path / "a.h5", stored)


def test_float32_value_at_a_float64_bound_is_valid(tmp_path):
    stored, _ = create_values("f4", 0.1, 0, 0.1)
    assert_values_read(write_variable(tmp_path / "a.nc", stored, valid_max=0.1), stored)


@pytest.mark.parametrize(
    "attrs",
    [
        {"valid_range": np.array([0, 250], "i2")},
        {"_Unsigned": "true", "valid_range": np.array([0, -6], "i1")},
    ],
)
def test_valid_range_of_unsigned_bytes(tmp_path, attrs):
    stored, expected = create_values("u1", 253, 0, 250)
    path = write_variable(tmp_path / "a.nc", stored.view("i1"), "NETCDF3_CLASSIC", **attrs)
    assert_values_read(path, expected)


@pytest.mark.parametrize(
    "valid_range",
    [np.array(each, dtype) for each in ([250, 300], [-2500, 2500]) for dtype in ("f4", "i2")],
    ids=repr,
)
@pytest.mark.parametrize("scale", [0.01, -0.01])
def test_valid_range_in_packed_or_unpacked_units(tmp_path, valid_range, scale):
    stored, expected = create_values("i2", 9000, -2400, 2400)
    attrs = {"scale_factor": scale, "add_offset": 275.0, "valid_range": valid_range}
    assert_values_read(write_variable(tmp_path / "a.nc", stored, **attrs), expected * scale + 275)


@pytest.mark.parametrize("storage", STORAGES)
def test_range_that_discards_most_values_is_refused(tmp_path, storage):
    stored, _ = create_values(low=-5, high=30)
    with pytest.raises(sp.StreamPCAError, match="valid range of 200 to 350.*discard most.*xarray"):
        sp.accumulate(write_array(tmp_path, storage, stored, valid_range=[200.0, 350.0]))


def test_flags_in_most_values_are_missing_and_reported(tmp_path, caplog):
    stored, _ = create_values()
    stored[:, 1:] = -9999
    moments = sp.accumulate(write_variable(tmp_path / "a.nc", stored, valid_min=0.0))
    assert moments.masked.tolist() == [False, True, True]
    assert "outside its valid range" in caplog.text


@pytest.mark.parametrize("storage", STORAGES)
def test_parameters_for_each_column(tmp_path, storage):
    stored, expected = create_values("i2", -2)
    attrs = {
        "scale_factor": [1.0, 10.0, 100.0],
        "add_offset": 5.0,
        "nodatavals": [-1.0, -2.0, -3.0],
    }
    path, expected = write_array(tmp_path, storage, stored, **attrs), expected * [1, 10, 100] + 5
    assert_values_read(path, expected)
    assert_values_read(path, expected[:, [2, 1]], columns=[2, 1])
    with pytest.raises(sp.StreamPCAError, match="3 different entries in scale_factor"):
        sp.accumulate(path, sample_dims=1)


def test_scale_that_is_not_a_number_is_refused(tmp_path):
    with pytest.raises(sp.StreamPCAError, match="scale_factor='tenths'"):
        sp.accumulate(write_array(tmp_path, "hdf5", create_values()[0], scale_factor="tenths"))


def open_unmasked_dataset(path):
    dataset = netCDF4.Dataset(path)
    dataset.set_auto_maskandscale(False)
    return dataset


@pytest.mark.parametrize(
    ("open_dataset", "file_format"),
    [
        (netCDF4.Dataset, "NETCDF4"),
        (open_unmasked_dataset, "NETCDF4"),
        (h5netcdf.File, "NETCDF4"),
        (netcdf_file, "NETCDF3_CLASSIC"),
        (lambda path: netcdf_file(path, maskandscale=True), "NETCDF3_CLASSIC"),
        (lambda path: xr.open_dataset(path, mask_and_scale=False), "NETCDF4"),
    ],
)
def test_open_variables_keep_their_masks(tmp_path, open_dataset, file_format):
    stored, expected = create_values("i2", -999)
    path = write_variable(tmp_path / "a.nc", stored, file_format, -999, scale_factor=0.5)
    with open_dataset(path) as dataset:
        assert_values_read(dataset, expected / 2)
        assert_values_read(dataset.variables["v"], expected / 2)
        assert_values_read([dataset.variables["v"], expected / 2], np.r_[expected, expected] / 2)
        moments = sp.Accumulator(missing="drop").update(dataset.variables["v"]).moments
    np.testing.assert_allclose(moments.mean, np.delete(expected, 7, 0).mean(axis=0) / 2)


@pytest.mark.parametrize("open_dataset", [netCDF4.Dataset, h5netcdf.File])
def test_closed_variable_is_refused(tmp_path, open_dataset):
    with open_dataset(write_variable(tmp_path / "a.nc", create_values()[0])) as dataset:
        variable = dataset["v"]
    with pytest.raises(sp.StreamPCAError, match="closed"):
        sp.accumulate(variable)


@pytest.mark.parametrize(
    "split",
    [list, tuple, iter, lambda x: [x[:9], x[9:]], lambda x: [[*x]]],
)
def test_lists_of_masked_arrays_keep_their_masks(split):
    stored, expected = create_values(marker=-999)
    assert_values_read(split(np.ma.masked_equal(stored, -999)), expected)


@pytest.mark.parametrize("attrs", [{"_FillValue": -999}, {"nodata": -999}, {"nodatavals": (-999,)}])
def test_markers_in_xarray_attributes_are_missing(attrs):
    stored, expected = create_values(marker=-999)
    array = xr.DataArray(stored, attrs=attrs | {"valid_range": [0, 1]})
    for source in array, array.chunk(16), iter([array[:9], array[9:]]):
        assert_values_read(source, expected)
    assert sp.Accumulator(missing="drop").update(array).count == 39


def test_accumulator_applies_the_valid_range_of_an_open_variable(tmp_path):
    path = write_variable(tmp_path / "a.nc", create_values(marker=-9999)[0], valid_min=0.0)
    with h5netcdf.File(path) as dataset:
        assert sp.Accumulator(missing="drop").update(dataset["v"]).count == 39
