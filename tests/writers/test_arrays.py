"""Scores written as .npy and Zarr, and atomic replacement of outputs."""

import errno
import os

import dask.array as da
import numpy as np
import pytest
import zarr

import streampca as sp
from streampca.writers import base as base_writer
from tests.helpers import create_rows, snapshot_directory, write_zarr

X = create_rows(offset=1e12)


@pytest.fixture
def small_score_chunks(monkeypatch):
    monkeypatch.setattr(base_writer, "_MAX_CHUNK_BYTES", 400)


@pytest.mark.usefixtures("small_score_chunks")
@pytest.mark.parametrize("rows", [None, slice(3, 480, 3)])
@pytest.mark.parametrize("source", ["zarr", "stream"])
def test_score_chunks_cross_partition_boundaries(source, rows, tmp_path):
    model = sp.pca(X, 2)
    data = (
        write_zarr(tmp_path / "x.zarr", X, (37, 6)) if source == "zarr" else iter(np.split(X, 50))
    )
    model.transform(data, tmp_path / "s.zarr", rows=rows, workers=3)
    written = zarr.open_array(tmp_path / "s.zarr", mode="r")
    assert written.chunks == (25, 2)
    np.testing.assert_allclose(written[...], model.transform(X[rows or slice(None)]), atol=1e-13)


def test_all_zero_scores_round_trip(tmp_path):
    sp.pca(np.ones((9, 2))).transform(np.ones((9, 2)), tmp_path / "s.zarr")
    assert sp.accumulate(tmp_path / "s.zarr").mean.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["s.zarr", "s.npy"])
def test_output_is_replaced_atomically(name, tmp_path):
    model, invalid_rows = sp.pca(X, 2), X.copy()
    invalid_rows[-1, 0] = np.nan
    model.transform(X, tmp_path / name)
    before = snapshot_directory(tmp_path)
    for source in invalid_rows, iter(np.split(invalid_rows, 5)):
        with pytest.raises(sp.StreamPCAError, match="row 499"):
            model.transform(source, tmp_path / name, workers=2)
        assert snapshot_directory(tmp_path) == before
    model.transform(X[:7], tmp_path / name)
    assert sp.accumulate(tmp_path / name).count == 7
    assert os.listdir(tmp_path) == [name]


def test_destructive_and_invalid_outputs_are_rejected(tmp_path):
    model, path = sp.pca(X, 2), write_zarr(tmp_path / "x.zarr", X)
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "link.zarr").symlink_to(path)
    (tmp_path / "photos.zarr").mkdir()
    (tmp_path / "photos.zarr" / "cat.jpg").write_text("meow")
    zarr.create_group(tmp_path / "group.zarr")
    before = snapshot_directory(tmp_path)
    for source, out, message in [
        (path, "x.zarr", "also an input"),
        (path, "link.zarr", "also an input"),
        (path, "x.zarr/scores.zarr", "also an input"),
        (zarr.open_array(path), "x.zarr", "also an input"),
        (da.from_zarr(path) + 1, "x.zarr", "also an input"),
        (np.load(tmp_path / "x.npy", "r"), "x.npy", "also an input"),
        (X, "photos.zarr", "not a Zarr array"),
        (X, "group.zarr", "not a Zarr array"),
        (X, "nowhere/s.zarr", "does not exist"),
        (X, "s.txt", ".zarr, .npy or .nc"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            model.transform(source, tmp_path / out)
    assert snapshot_directory(tmp_path) == before


def test_write_failure_preserves_previous_state_and_scores(tmp_path):
    """RLIMIT_FSIZE makes the operating system fail the writes, as a full disk would."""
    resource = pytest.importorskip("resource")
    path, state = write_zarr(tmp_path / "x.zarr", create_rows(2000, 30)), tmp_path / "m.npz"
    model = sp.update(state, path, rows=slice(1000))
    model.transform(path, tmp_path / "s.npy")
    before, limits = snapshot_directory(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for action in (
        lambda: sp.save(model, state),
        lambda: sp.update(state, path, rows=slice(2000)),
        lambda: model.transform(path, tmp_path / "s.npy"),
        lambda: model.transform(path, tmp_path / "s.zarr"),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        try:
            with pytest.raises(
                sp.StreamPCAError, match=f"Cannot write.*{os.strerror(errno.EFBIG)}"
            ):
                action()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert snapshot_directory(tmp_path) == before
