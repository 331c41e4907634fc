"""Checkpoints and cursors written by release 0.1.0 resume, and give the uninterrupted result.

tests/released/1/unfinished.zip has one directory for each job below, with the files that release
0.1.0 left when the job was interrupted. The archive is never written again. Every path is in
fsspec's in-memory file system, so that it is the same on every machine.
"""

import zipfile
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr

import streampca as sp
from streampca.execution.progress import ProgressTracker

ARCHIVE = Path(__file__).parent / "released" / "1" / "unfinished.zip"
ROOT = "memory://unfinished"
TALL, WIDE = f"{ROOT}/tall", f"{ROOT}/wide"
# Exact integers, so that no library's version can change them.
ROWS = (np.arange(64 * 300).reshape(64, 300) ** 3 % 1009).astype(np.float64)


def write_sources():
    for directory, rows in (TALL, ROWS[:, :6]), (WIDE, ROWS):
        for index, file_rows in enumerate(np.split(rows, 8)):
            with fsspec.open(f"{directory}/{index}.npy", "wb") as file:
                np.save(file, file_rows)


def accumulate_moments(directory, **options):
    selection = {"weights": np.arange(64), "rows": slice(1, None, 2), "columns": [4, 1, 2]}
    return sp.accumulate(TALL, **selection, **options).covariance()


def write_scores(directory, suffix, **options):
    sp.load(f"{ROOT}/model.npz").transform(TALL, output := f"{directory}/scores{suffix}", **options)
    if suffix == ".zarr":
        return zarr.open_array(output, mode="r")[...]
    return pd.read_parquet(output).to_numpy()


def fit_wide(directory, **options):
    return sp.pca(WIDE, 2, **options).components


def fit_weighted_wide(directory, feature_count, **options):
    hashed = {"columns": slice(feature_count), "feature_weights": range(1, feature_count + 1)}
    return fit_wide(directory, preprocess="log1p", **hashed, **options)


JOBS = {
    "moments": accumulate_moments,
    "scores-zarr": partial(write_scores, suffix=".zarr"),
    "scores-parquet": partial(write_scores, suffix=".parquet"),
    "wide-first-pass": partial(fit_wide, solver="gram", columns=slice(200)),
    "gram": partial(fit_wide, solver="gram"),
    "gram-weighted": partial(fit_weighted_wide, feature_count=290, solver="gram"),
    "krylov": partial(fit_wide, solver="krylov", columns=slice(80)),
    "krylov-weighted": partial(fit_weighted_wide, feature_count=80, solver="krylov"),
}


@pytest.fixture(autouse=True)
def released_files():
    filesystem = fsspec.filesystem("memory")
    write_sources()
    with zipfile.ZipFile(ARCHIVE) as archive:
        filesystem.pipe({f"{ROOT}/{name}": archive.read(name) for name in archive.namelist()})
    filesystem.mkdir(f"{ROOT}/uninterrupted")
    yield
    filesystem.rm(ROOT, recursive=True)


@pytest.mark.parametrize("name", JOBS)
def test_checkpoint_resumes(name, monkeypatch):
    row_counts = []
    monkeypatch.setattr(
        ProgressTracker, "advance", lambda _, row_count: row_counts.append(row_count)
    )
    expected = JOBS[name](f"{ROOT}/uninterrupted")
    uninterrupted_row_count = sum(row_counts)
    row_counts.clear()
    resumed = JOBS[name](f"{ROOT}/{name}", checkpoint=f"{ROOT}/{name}/run.npz")
    np.testing.assert_allclose(resumed, expected, rtol=1e-12, atol=1e-9)
    assert 0 < sum(row_counts) < uninterrupted_row_count


def test_cursor_continues_after_the_scored_rows(tmp_path):
    # A cursor is locked while in use, which the in-memory file system does not support.
    model, cursor = sp.load(f"{ROOT}/model.npz"), tmp_path / "cursor.npz"
    fsspec.filesystem("memory").get_file(f"{ROOT}/cursor.npz", cursor)
    assert [model.odd_rows(TALL, since=cursor).count for _ in range(2)] == [64 - 21, 0]
