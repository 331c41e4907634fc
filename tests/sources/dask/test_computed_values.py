"""A Dask or xarray object gives the statistics of its computed values."""

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca as sp
from tests.helpers import assert_moments_match, write_zarr

STORED = np.random.default_rng(0).integers(1, 200, (24, 4, 3)).astype("i2")
ATTRIBUTES = [
    {},
    {"scale_factor": 0.5, "add_offset": 3.0},
    {"_FillValue": int(STORED[1, 0, 0])},
    {"missing_value": int(STORED[2, 0, 0]), "nodata": int(STORED[3, 0, 0])},
    {"valid_range": [20, 180]},
]


def assign_row(array):
    array = array.copy()
    array[3] = 7
    return array


ARRAY_STEPS = [
    lambda array: array,
    lambda array: array[::-1],
    lambda array: array[2:],
    lambda array: array[:, [2, 0, 1]],
    lambda array: array.astype("f4"),
    lambda array: array.rechunk({0: 5, 1: 2}),
    lambda array: array - array.mean(axis=0),
    lambda array: array.map_blocks(np.negative, name=f"array-negated-{array.name}"),
    lambda array: da.concatenate([array, array[:7] * 2]),
    lambda array: array.swapaxes(1, 2),
    lambda array: array.persist(),
    assign_row,
]
XARRAY_STEPS = [
    lambda array: array,
    lambda array: array.isel(time=slice(None, None, -1)),
    lambda array: array.isel(time=slice(3, None), y=[2, 0, 1]),
    lambda array: array.transpose("time", "x", "y"),
    lambda array: array.chunk(time=5),
    lambda array: array - array.mean("time"),
    lambda array: array.copy(data=array.data * 2),
    lambda array: array.roll(x=1),
    lambda array: array.compute(),
]
FRAME_STEPS = [
    lambda frame: frame[frame.a > 40],
    lambda frame: frame.assign(b=frame.b / frame.b.max()),
    lambda frame: frame[["c", "a", "b"]],
    lambda frame: frame.repartition(npartitions=2),
    lambda frame: frame.shuffle("a"),
    lambda frame: frame.sort_values("c"),
    lambda frame: frame.sample(frac=0.8, random_state=0),
    lambda frame: dd.concat([frame, frame + 1]),
    lambda frame: frame.drop_duplicates(),
]


def apply_steps(lazy, steps, rng):
    for index in rng.integers(len(steps), size=rng.integers(4)):
        lazy = steps[index](lazy)
    return lazy


def assert_matches_computed(lazy, rng):
    expected = np.asarray(lazy.compute())
    expected = expected.reshape(len(expected), -1)
    assert_moments_match(sp.accumulate(lazy), expected)
    is_frame = hasattr(lazy, "columns")
    columns, rows = rng.permutation(3)[:2], slice(None) if is_frame else slice(2, 13)
    options = {"columns": [*lazy.columns[columns]]} if is_frame else {"columns": columns}
    moments = sp.accumulate(lazy, rows=None if is_frame else rows, **options)
    assert_moments_match(moments, expected[rows][:, columns])


@pytest.mark.parametrize("attributes", ATTRIBUTES, ids=str)
def test_dask_applies_no_attributes(tmp_path, attributes):
    path = write_zarr(tmp_path / "x.zarr", STORED, (8, 4, 3), attributes=attributes)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=STORED, chunks=(8, 4, 3)).attrs.update(attributes)
        for array in da.from_zarr(path), da.from_array(file["x"]):
            assert_moments_match(sp.accumulate(array), STORED)


def test_invalid_attribute_is_ignored(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", STORED, attributes={"scale_factor": "unknown"})
    assert_moments_match(sp.accumulate(da.from_zarr(path)), STORED)


def test_custom_getitem_is_applied(tmp_path):
    stored = zarr.open_array(write_zarr(tmp_path / "x.zarr", STORED), mode="r")
    array = da.from_array(stored, 8, getitem=lambda source, key: source[key] * 2)
    assert_moments_match(sp.accumulate(array), STORED * 2)


def test_update_reads_only_the_rows_of_the_dask_array(tmp_path, disable_settle_delay):
    path = write_zarr(tmp_path / "x.zarr", STORED[:8], (8, 4, 3))
    sp.save(sp.accumulate(da.from_zarr(path)), tmp_path / "m.npz")
    zarr.open_array(path).append(STORED[8:16])
    array = da.from_zarr(path)
    zarr.open_array(path).append(STORED[16:])
    assert_moments_match(sp.update(tmp_path / "m.npz", array), array.compute())


def test_absent_chunk_is_refused_although_its_fill_value_is_a_marker(tmp_path):
    options = {"fill_value": -999, "attributes": {"_FillValue": -999}}
    path = write_zarr(tmp_path / "x.zarr", STORED, (8, 4, 3), **options)
    (path / "c/1/0/0").unlink()
    with pytest.raises(sp.StreamPCAError, match="c/1/0/0"):
        sp.accumulate(da.from_zarr(path))


@pytest.mark.parametrize("seed", range(12))
def test_generated_dask_arrays(tmp_path, seed):
    rng = np.random.default_rng(seed)
    attributes, chunks = ATTRIBUTES[seed % 5], (int(rng.integers(6, 25)), 4, 3)
    options = {"attributes": attributes, "zarr_format": int(rng.integers(2, 4))}
    path = write_zarr(tmp_path / "x.zarr", STORED, chunks, **options)
    array = da.from_zarr(path, chunks=[None, (7, 3, 3)][seed % 2], inline_array=seed % 3 == 0)
    assert_matches_computed(apply_steps(array, ARRAY_STEPS, rng), rng)


@pytest.mark.filterwarnings("ignore:The specified chunks separate")
@pytest.mark.parametrize("seed", range(8))
def test_generated_xarray_objects(tmp_path, seed):
    rng, dataset = np.random.default_rng(seed), xr.Dataset({"v": (("time", "y", "x"), STORED / 4)})
    packed = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}
    encoding, path = {"v": packed if seed % 3 else {}}, tmp_path / "x"
    if seed % 2:
        dataset.to_zarr(path, encoding=encoding, consolidated=False)
        options = {"engine": "zarr", "consolidated": False}
    else:
        dataset.to_netcdf(path, encoding=encoding, **(options := {"engine": "h5netcdf"}))
    with xr.open_dataset(path, chunks=[None, {"time": 7}][seed // 2 % 2], **options) as opened:
        assert_matches_computed(apply_steps(opened.v, XARRAY_STEPS, rng), rng)


@pytest.mark.parametrize("seed", range(6))
def test_generated_dask_frames(seed):
    rng = np.random.default_rng(seed)
    frame = dd.from_pandas(pd.DataFrame(STORED.reshape(-1, 3), columns=[*"abc"]), npartitions=3)
    assert_matches_computed(apply_steps(frame, FRAME_STEPS, rng), rng)
