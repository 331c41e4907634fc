"""Compressed HDF5 chunks that are decoded outside h5py's lock, compared with h5py's own read."""

import io
import zlib
from contextlib import contextmanager
from unittest import mock

import anndata
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import streampca as sp
from streampca.sources.groups import hdf5_chunks
from streampca.sources.groups.hdf5_chunks import create_box_reader
from tests.helpers import assert_moments_match, create_rows

ROWS = create_rows(2500, 5)
CHUNK_SHAPE = (1000, 3)
# h5py's order and NetCDF's are among these.
PIPELINES = [
    ["deflate"],
    ["shuffle", "deflate"],
    ["deflate", "shuffle"],
    ["shuffle", "deflate", "fletcher32"],
    ["fletcher32", "shuffle", "deflate"],
]


@contextmanager
def decode_small_chunks():
    with mock.patch.object(hdf5_chunks, "_MIN_CHUNK_BYTES", 0):
        yield


@contextmanager
def record_sliced_datasets():
    """The names of the datasets that HDF5 itself decodes."""
    names, get_item = set(), h5py.Dataset.__getitem__

    def record_read(dataset, *arguments, **keywords):
        names.add(dataset.name)
        return get_item(dataset, *arguments, **keywords)

    with mock.patch.object(h5py.Dataset, "__getitem__", record_read):
        yield names


def create_dataset(file, name, pipeline, **keywords):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for filter_name in pipeline:
        getattr(properties, f"set_{filter_name}")()
    return file.create_dataset(name, dcpl=properties, **keywords)


def draw_box(data, shape):
    starts = [data.draw(st.integers(0, length - 1)) for length in shape]
    return tuple(
        slice(start, data.draw(st.integers(start + 1, length)))
        for start, length in zip(starts, shape, strict=True)
    )


@seed(0)
@settings(max_examples=150, deadline=None, database=None)
@given(
    shape=st.lists(st.integers(1, 12), min_size=1, max_size=3).map(tuple),
    dtype=st.sampled_from(["<f8", ">f8", "<f4", ">f4", "<f2", ">i2", "<u4", ">i8", "u1", "?"]),
    pipeline=st.sampled_from(PIPELINES),
    is_complete=st.booleans(),
    data=st.data(),
)
def test_boxes_equal_those_of_h5py(shape, dtype, pipeline, is_complete, data):
    chunk_shape = tuple(data.draw(st.integers(1, length)) for length in shape)
    values = np.random.default_rng(0).uniform(0, 200, shape).astype(dtype)
    layout = {"shape": shape, "dtype": dtype, "chunks": chunk_shape, "fillvalue": 1}
    skip_mask = data.draw(st.integers(0, 2 ** len(pipeline) - 1))
    applied = [name for position, name in enumerate(pipeline) if not skip_mask >> position & 1]
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        dataset = create_dataset(file, "x", pipeline, **layout)
        # The first chunk is written with only the filters that `skip_mask` leaves.
        other, origin = create_dataset(file, "y", applied, **layout), (0,) * len(shape)
        other[...] = values
        if data.draw(st.booleans()):
            dataset.id.write_direct_chunk(origin, other.id.read_direct_chunk(origin)[1], skip_mask)
            written = np.s_[chunk_shape[0] :]
        else:
            written = np.s_[:]
        if not is_complete:
            written = slice(written.start, data.draw(st.integers(0, shape[0])))
        dataset[written] = values[written]
        is_complete = dataset.id.get_num_chunks() == other.id.get_num_chunks()
    boxes = [draw_box(data, shape) for _ in range(3)] + [tuple(slice(0, n) for n in shape)]
    with h5py.File(buffer) as file, decode_small_chunks():
        expected = file["x"][...]
        with record_sliced_datasets() as sliced:
            read_box = create_box_reader(file["x"], "x")
            for box in boxes:
                np.testing.assert_array_equal(actual := read_box(box), expected[box], strict=True)
                # The result shares no memory with a cached chunk.
                actual.fill(0)
        assert bool(sliced) != is_complete


def test_netcdf4(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        dims = file.createDimension("time"), file.createDimension("station", 5)
        keywords = {"zlib": True, "fletcher32": True, "chunksizes": CHUNK_SHAPE, "endian": "big"}
        file.createVariable("x", ">f8", dims, **keywords)[:] = ROWS
    with record_sliced_datasets() as sliced:
        assert_moments_match(sp.accumulate(path, workers=2), ROWS)
    assert "/x" not in sliced


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_h5ad(tmp_path, convert):
    rows = np.where(np.random.default_rng(0).random(ROWS.shape) < 0.5, ROWS, 0)
    anndata.AnnData(convert(rows)).write_h5ad(path := tmp_path / "a.h5ad", compression="gzip")
    with decode_small_chunks(), record_sliced_datasets() as sliced:
        assert_moments_match(sp.accumulate(path), rows)
    assert not any(name.startswith("/X") for name in sliced)


def test_other_filters_and_converted_types_are_read_by_hdf5(tmp_path):
    stored_type = h5py.h5t.STD_I32LE.copy()
    stored_type.set_precision(24)
    stored_type.set_offset(3)
    rows = np.random.default_rng(0).integers(-2000, 2000, (2500, 5))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        layout = {"data": rows, "chunks": (1000, 5)}
        file.create_dataset("lzf", compression="lzf", **layout)
        file.create_dataset("scaled", compression="gzip", scaleoffset=0, **layout)
        file.create_dataset(
            "narrow", dtype=h5py.Datatype(stored_type), compression="gzip", **layout
        )
    for name in "lzf", "scaled", "narrow":
        assert_moments_match(sp.accumulate(path, variable=name), rows)


def test_unflushed_writes_are_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", ROWS.shape, "f8", chunks=CHUNK_SHAPE, compression="gzip")
        for rows in ROWS, ROWS[::-1]:
            dataset[...] = rows + 1
            assert_moments_match(sp.accumulate(dataset, rows=slice(1200)), rows[:1200] + 1)


@pytest.mark.parametrize(
    ("has_checksum", "damage"),
    [
        (False, lambda raw: raw[:-100]),
        (False, lambda raw: raw[:100] + bytes([raw[100] ^ 1]) + raw[101:]),
        (False, lambda raw: zlib.compress(bytes(800))),
        (True, lambda raw: raw[:-1] + bytes([raw[-1] ^ 1])),
    ],
    ids=["truncated", "bit flip", "short", "checksum"],
)
def test_damaged_chunk_is_named(tmp_path, has_checksum, damage):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        pipeline = ["shuffle", "deflate"] + ["fletcher32"] * has_checksum
        create_dataset(file, "x", pipeline, data=ROWS, chunks=CHUNK_SHAPE)
    with h5py.File(path, "r+") as file:
        dataset_id = file["x"].id
        dataset_id.write_direct_chunk((1000, 3), damage(dataset_id.read_direct_chunk((1000, 3))[1]))
    with pytest.raises(sp.StreamPCAError, match=r"chunk \[1000:2000, 3:5\] of .*a.h5/x is corrupt"):
        sp.accumulate(path)
    assert_moments_match(sp.accumulate(path, rows=slice(1000)), ROWS[:1000])
