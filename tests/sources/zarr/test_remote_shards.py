"""The chunks of a remote shard are fetched together."""

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

import streampca as sp
from streampca.schema.row_set import RowSet
from streampca.sources.discovery import SourceOpener
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(256, 4)


@pytest.fixture
def requests(monkeypatch):
    """The keys of the chunk files that are requested."""
    keys, cat_file = [], MemoryFileSystem.cat_file

    def record_request(self, path, *arguments, **options):
        keys.extend(path.split("/c/")[1:])
        return cat_file(self, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", record_request)
    return keys


def write_shards(tmp_path, chunks):
    return write_zarr(f"memory://{tmp_path}/x.zarr", X, chunks, shards=(128, 4))


@pytest.mark.parametrize("chunks", [(8, 4), (8, 1)])
def test_index_and_chunks_take_one_request_each(tmp_path, requests, chunks):
    url = write_shards(tmp_path, chunks)
    (source,) = SourceOpener().open(url)
    requests.clear()
    batches = source.read_batches(RowSet.from_bounds(0, len(X)), None)
    np.testing.assert_array_equal(np.concatenate([batch.values.copy() for batch in batches]), X)
    assert sorted(requests) == ["0/0", "0/0", "1/0", "1/0"]
    mask = np.arange(len(X)) % 40 < 9
    assert_moments_match(sp.accumulate(url, rows=mask, columns=[3, 0]), X[mask][:, [3, 0]])


def test_absent_chunk_within_a_group(tmp_path):
    url = write_shards(tmp_path, (8, 4))
    zarr.open_array(url)[16:24] = 0
    with pytest.raises(sp.StreamPCAError, match=r"Chunk \(2, 0\) in shard c/0/0"):
        sp.accumulate(url)
    assert_moments_match(sp.accumulate(url, absent="skip"), np.delete(X, np.s_[16:24], 0))


def test_corrupt_index_is_reported(tmp_path):
    url = write_shards(tmp_path, (8, 4))
    fsspec.filesystem("memory").pipe_file(f"{url}/c/1/0", b"x" * 1000)
    with pytest.raises(sp.StreamPCAError, match="Shard c/1/0 .* is corrupt"):
        sp.accumulate(url)
