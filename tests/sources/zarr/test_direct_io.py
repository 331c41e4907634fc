"""Reading stores larger than memory with O_DIRECT."""

import errno
import os

import pytest

import streampca as sp
from streampca.sources.zarr import chunk_store
from streampca.sources.zarr import source as zarr_source
from tests.helpers import (
    assert_moments_match,
    create_rows,
    write_zarr,
)


@pytest.fixture(params=["supported", "unsupported"])
def direct_io_paths(request, monkeypatch):
    """The paths opened with O_DIRECT, with every store treated as larger than memory."""
    # Some file systems reject the flag.
    if not hasattr(os, "O_DIRECT"):
        pytest.skip("this system has no O_DIRECT")
    monkeypatch.setattr(chunk_store, "get_usable_memory", lambda: 1)
    monkeypatch.setattr(chunk_store, "LARGE_CHUNK_BYTES", 1)
    monkeypatch.setattr(zarr_source, "_READ_AHEAD_BYTES", range(2**25))
    paths, original_open = [], os.open

    def record_open(path, flags, *args, **kwargs):
        if flags & os.O_DIRECT:
            paths.append(path)
            if request.param == "unsupported":
                raise OSError(errno.EINVAL, "Invalid argument")
        return original_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", record_open)
    return paths


@pytest.mark.parametrize(
    "layout", [{}, {"compressors": None}, {"shards": (900, 6)}, {"chunks": (300, 4)}]
)
def test_store_larger_than_memory_uses_direct_io(layout, direct_io_paths, tmp_path):
    x = create_rows(2000)
    path = write_zarr(tmp_path / "x.zarr", x, **{"chunks": (300, 6)} | layout)
    assert_moments_match(sp.accumulate(path), x)
    assert_moments_match(sp.accumulate(path, rows=slice(350, 1901), workers=2), x[350:1901])
    assert direct_io_paths


def test_direct_io_detects_absent_and_truncated_chunks(direct_io_paths, tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(2000), (300, 6), compressors=None)
    os.truncate(path / "c/2/0", 8192)
    with pytest.raises(sp.StreamPCAError, match=r"c/2/0 .* is corrupt"):
        sp.accumulate(path)
    os.remove(path / "c/2/0")
    with pytest.raises(sp.StreamPCAError, match=r"c/2/0 .* is not stored"):
        sp.accumulate(path)
    assert direct_io_paths
