"""Saving and loading state files."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from streampca.persistence.state_file import FORMAT_VERSION
from tests.helpers import assert_moments_match, create_rows, snapshot_directory, write_zarr

X = create_rows(offset=1e12)


def test_each_state_kind_round_trips(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "ü", "=1+1", "d", "e", "f"])
    model = sp.pca(frame, 0.9, standardize=True, whiten=True, ddof=1, exclude="d")
    for value in model, model.moments, sp.Accumulator().update(frame), sp.Moments():
        sp.save(value, tmp_path / "state")
        loaded = sp.load(tmp_path / "state")
        assert type(loaded) is type(value)
        actual, expected = (getattr(state, "moments", state) for state in (loaded, value))
        np.testing.assert_array_equal(actual.scatter, expected.scatter)
        assert (actual.features, actual.settings, actual.count) == (
            expected.features,
            expected.settings,
            expected.count,
        )
    sp.save(model, tmp_path / "state")
    np.testing.assert_array_equal(sp.load(tmp_path / "state").transform(X), model.transform(X))
    assert os.listdir(tmp_path) == ["state"]
    with np.load(tmp_path / "state", allow_pickle=False) as arrays:
        assert all(arrays[name].dtype.kind in "iuf" for name in arrays)


def test_saved_states_merge_at_full_accuracy(tmp_path):
    path, mask = write_zarr(tmp_path / "x.zarr", X), np.random.default_rng(0).random(500) < 0.5
    for name, rows in ("a.npz", mask), ("b.npz", ~mask):
        sp.save(sp.accumulate(path, rows=rows), tmp_path / name)
    assert_moments_match(sp.merge([tmp_path / "a.npz", tmp_path / "b.npz"]), X)


def test_corruption_is_detected_or_has_no_effect(tmp_path):
    path, model = tmp_path / "m.npz", sp.pca(X[:, :3])
    sp.save(model, path)
    original, rejected_count = path.read_bytes(), 0
    for position in range(0, len(original), 7):
        for data in original[:position], original[:position] + b"\x55" + original[position + 1 :]:
            path.write_bytes(data)
            try:
                loaded = sp.load(path)
            except sp.StreamPCAError as error:
                rejected_count += "m.npz" in str(error)
            else:
                np.testing.assert_array_equal(loaded.transform(X[:, :3]), model.transform(X[:, :3]))
                assert_moments_match(loaded, X[:, :3])
    assert rejected_count > len(original) / 7


def test_newer_unrelated_and_missing_files_are_rejected(tmp_path):
    np.savez(tmp_path / "newer.npz", format_version=FORMAT_VERSION + 1)
    np.savez(tmp_path / "foreign.npz", x=X)
    for name, message in [
        ("newer", "newer release"),
        ("foreign", "not a streampca"),
        ("no", "not exist"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=f"{name}.npz.*{message}"):
            sp.load(tmp_path / f"{name}.npz")


def test_save_rejects_directories_inputs_and_other_types(tmp_path):
    np.save(tmp_path / "x.npy", X)
    moments = sp.accumulate([tmp_path / "x.npy", write_zarr(tmp_path / "y.zarr", X + 1)])
    before = snapshot_directory(tmp_path)
    for name in "x.npy", "y.zarr", "y.zarr/zarr.json", "nowhere/m.npz":
        with pytest.raises(sp.StreamPCAError, match="also an input|does not exist"):
            sp.save(moments, tmp_path / name)
    with pytest.raises(sp.StreamPCAError, match="is a directory"):
        sp.save(sp.Moments(), tmp_path / "y.zarr")
    with pytest.raises(TypeError, match="path comes second"):
        sp.save("m.npz", moments)
    assert snapshot_directory(tmp_path) == before


def test_save_preserves_symlink_and_permissions(tmp_path):
    sp.save(sp.Moments(), tmp_path / "real.npz")
    (tmp_path / "real.npz").chmod(0o600)
    (tmp_path / "link.npz").symlink_to(tmp_path / "real.npz")
    sp.save(sp.accumulate(X), tmp_path / "link.npz")
    assert sp.load(tmp_path / "real.npz").count == 500
    assert (tmp_path / "real.npz").stat().st_mode & 0o777 == 0o600


def test_header_is_plain_json(tmp_path):
    sp.save(sp.pca(write_zarr(tmp_path / "x.zarr", X), 2), tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as arrays:
        header = json.loads(arrays["header"].tobytes())
    assert (header["kind"], header["count"], header["ledger"][0]["done"]) == (
        "model",
        500,
        [[0, 500]],
    )
