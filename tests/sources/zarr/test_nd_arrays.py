"""Zarr arrays with coordinates, or with other sample axes than the first."""

from collections import deque

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import streampca as sp
from streampca.schema.row_set import RowSet
from streampca.sources.arrays import metadata
from streampca.sources.discovery import SourceOpener
from tests.helpers import (
    assert_moments_match,
    measure_peak_bytes,
    open_counting_array,
    write_zarr,
)
from tests.sources.array_formats import (
    CUBE,
    to_data_array,
    to_table,
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(metadata, "_TARGET_BATCH_BYTES", 2**11)


def test_absent_tile_skips_only_its_pixels(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", CUBE, (40, 3, 2))
    (path / "c/0/1/1").unlink()
    with pytest.raises(sp.StreamPCAError, match=r"\[0:40, 3:6, 2:4\].* is not stored"):
        sp.accumulate(path, sample_dims=(1, 2))
    kept = np.ones((6, 5), bool)
    kept[3:, 2:4] = False
    assert_moments_match(sp.accumulate(path, sample_dims=(1, 2), absent="skip"), CUBE[:, kept].T)
    (path / "c/0/0/0").write_bytes(b"junk")
    with pytest.raises(sp.StreamPCAError, match="c/0/0/0 .* is corrupt"):
        sp.accumulate(path, sample_dims=(1, 2), absent="skip")


def test_zarr_handles_keep_their_coordinates(tmp_path):
    data = to_data_array().assign_coords(y=np.arange(6.0) * 10)
    data.to_zarr(tmp_path / "x.zarr", consolidated=False)
    group = zarr.open_group(tmp_path / "x.zarr", mode="r")
    for source in group, group["v"], tmp_path / "x.zarr" / "v":
        assert_array_equal(sp.pca(source, 1).to_xarray().y, data.y)


@pytest.mark.parametrize("sample_dims", [(1,), (0, 1), (2, 0)])
def test_each_required_chunk_is_fetched_once(tmp_path, sample_dims):
    array, reads = open_counting_array(write_zarr(tmp_path / "x.zarr", CUBE, (7, 4, 2)))
    (source,) = SourceOpener(sample_dims=sample_dims).open(array)
    table = to_table(CUBE, sample_dims)
    rows, columns = RowSet.from_bounds(1, len(table) - 1), np.array([1, 0])
    batches = [batch.values.copy() for batch in source.read_batches(rows, columns)]
    assert_array_equal(np.concatenate(batches), table[1:-1, columns])
    assert len(reads) == len(set(reads)) == {(1,): 2, (0, 1): 12, (2, 0): 18}[sample_dims]


@pytest.mark.parametrize("sample_dims", [(0,), (1, 2), (2, 1)])
def test_reader_stays_within_its_memory_estimate(tmp_path, sample_dims):
    cube = np.random.default_rng(0).standard_normal((32, 200, 200))
    path = write_zarr(tmp_path / "x.zarr", cube, (8, 64, 64))
    (source,) = SourceOpener(sample_dims=sample_dims).open(path)
    rows = RowSet.from_bounds(0, source.info.row_count)
    source.chunk_grid.split_columns(None)
    peak_bytes = measure_peak_bytes(lambda: deque(source.read_batches(rows, None), maxlen=0))
    assert peak_bytes <= source.estimate_reader_bytes(None)
