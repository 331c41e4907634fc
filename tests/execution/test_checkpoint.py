import os
from dataclasses import dataclass

import numpy as np
import pytest
import zarr

import streampca as sp
from streampca.api.functions import compute_statistic
from tests.helpers import (
    CountingStore,
    assert_moments_match,
    create_rows,
    open_counting_array,
    snapshot_directory,
    write_zarr,
)
from tests.stats.toy_statistic import RangeStatistic

X = create_rows(2000, offset=1e9)


class FailingStore(CountingStore):
    async def get(self, key, prototype, byte_range=None):
        if key == "c/25/0":
            raise PermissionError("simulated read failure")
        return await super().get(key, prototype, byte_range)


def open_failing_array(path):
    return zarr.open_array(FailingStore(zarr.storage.LocalStore(path, read_only=True)), mode="r")


@pytest.fixture
def path(tmp_path):
    return write_zarr(tmp_path / "x.zarr", X, (50, 6))


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "run.npz"


@pytest.fixture
def unfinished_checkpoint(path, checkpoint):
    with pytest.raises(sp.StreamPCAError, match="simulated read failure"):
        sp.accumulate(
            open_failing_array(path), checkpoint=checkpoint, checkpoint_every=0, workers=1
        )
    return checkpoint


@pytest.mark.parametrize("workers", [1, 3])
def test_run_resumes_from_last_save(path, unfinished_checkpoint, workers):
    saved_count = sp.load(unfinished_checkpoint).count
    assert_moments_match(sp.load(unfinished_checkpoint), X[:saved_count])
    array, reads = open_counting_array(path)
    assert_moments_match(sp.pca(array, 2, checkpoint=unfinished_checkpoint, workers=workers), X)
    assert saved_count >= 1000
    # Only the remaining chunks, because the tokens of the others are unchanged.
    assert len(reads) == (2000 - saved_count) // 50
    assert_moments_match(sp.accumulate(path, checkpoint=unfinished_checkpoint), X)


def test_merge_refuses_an_unfinished_checkpoint(unfinished_checkpoint):
    with pytest.raises(
        sp.StreamPCAError, match=f"rows {sp.load(unfinished_checkpoint).count}:2000"
    ):
        sp.merge([unfinished_checkpoint])


def test_weights_and_selections_resume(path, checkpoint):
    options = {"weights": np.arange(2000.0), "rows": X[:, 0] > 1e9, "columns": [3, 1]}
    with pytest.raises(sp.StreamPCAError, match="simulated read failure"):
        sp.accumulate(
            open_failing_array(path), checkpoint=checkpoint, checkpoint_every=0, **options
        )
    with pytest.raises(sp.StreamPCAError, match="weights"):
        sp.accumulate(path, checkpoint=checkpoint, **options | {"weights": np.ones(2000)})
    rows = options["rows"]
    moments = sp.accumulate(path, checkpoint=checkpoint, **options)
    assert_moments_match(moments, X[rows][:, [3, 1]], options["weights"][rows])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "single"}, "precision='double', not 'single'"),
        ({"columns": [0, 1]}, r"columns='all', not \[0, 1\]"),
        ({"rows": slice(1500)}, "rows 0:2000 of .*, not rows 0:1500"),
        ({"part": (0, 2)}, "part=None, not '0/2'"),
        ({"absent": "fill"}, "absent"),
    ],
)
def test_changed_options_are_refused(path, unfinished_checkpoint, options, message):
    before = snapshot_directory(path.parent)
    with pytest.raises(sp.StreamPCAError, match=f"run.npz' was made.*{message}"):
        sp.accumulate(path, checkpoint=unfinished_checkpoint, **options)
    assert snapshot_directory(path.parent) == before


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("y.zarr", X, "made from .*x.zarr, not .*y.zarr"),
        ("x.zarr", X[:, :4], "has n_features=6, but .*x.zarr' has 4"),
        ("x.zarr", X[:1900], "not rows 0:1900"),
        ("x.zarr", X + 1, "rewritten"),
    ],
)
def test_changed_data_is_refused(unfinished_checkpoint, tmp_path, name, data, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(
            write_zarr(tmp_path / name, data, overwrite=True), checkpoint=unfinished_checkpoint
        )


def test_checkpoint_never_overwrites_another_state(path, checkpoint):
    sp.save(sp.accumulate(path), checkpoint)
    before = snapshot_directory(path.parent)
    with pytest.raises(sp.StreamPCAError, match="not a checkpoint"):
        sp.accumulate(path, checkpoint=checkpoint)
    with pytest.raises(sp.StreamPCAError, match="stored at a path or URL"):
        sp.accumulate(X, checkpoint=checkpoint.with_name("other.npz"))
    assert snapshot_directory(path.parent) == before


@pytest.mark.parametrize("name", ["s.zarr", "s.npy"])
def test_transform_resumes(path, checkpoint, tmp_path, name):
    model, out = sp.pca(X, 2), tmp_path / name
    with pytest.raises(sp.StreamPCAError, match="simulated read failure"):
        model.transform(open_failing_array(path), out, checkpoint=checkpoint, checkpoint_every=0)
    assert not out.exists()
    with pytest.raises(sp.StreamPCAError, match="made with model"):
        sp.pca(X, 3).transform(path, out, checkpoint=checkpoint)
    array, reads = open_counting_array(path)
    model.transform(array, out, checkpoint=checkpoint, workers=3)
    assert len(reads) <= 23
    written = np.load(out) if name == "s.npy" else zarr.open_array(out)[...]
    np.testing.assert_allclose(written, model.transform(X), rtol=0, atol=1e-13)
    assert sorted(os.listdir(tmp_path)) == [name, "x.zarr"]


@pytest.mark.parametrize("window_options", [{}, {"window": 1500}])
def test_update_resumes(path, checkpoint, tmp_path, window_options):
    state, options = tmp_path / "m.npz", {"checkpoint": checkpoint, "rows": slice(2000)}
    sp.update(state, path, rows=slice(100), **window_options)
    with pytest.raises(sp.StreamPCAError, match="simulated read failure"):
        sp.update(state, open_failing_array(path), checkpoint_every=0, **options)
    assert sp.load(state).count == 100
    array, reads = open_counting_array(path)
    assert_moments_match(
        sp.update(state, array, **options), X[-window_options.get("window", 2000) :]
    )
    assert len(reads) <= 23
    assert not checkpoint.exists()


def test_statistic_with_default_repr_is_refused(path, checkpoint):
    class UnnamedStatistic(RangeStatistic):
        __repr__ = object.__repr__

    with pytest.raises(sp.StreamPCAError, match="UnnamedStatistic has the default"):
        compute_statistic(path, UnnamedStatistic(), checkpoint=checkpoint)
    assert not checkpoint.exists()


def test_statistics_with_different_arrays_do_not_share_a_checkpoint(path, checkpoint):
    @dataclass(frozen=True)
    class BinnedStatistic(RangeStatistic):
        edges: np.ndarray = None

    edges = np.linspace(0, 1, 2001)
    compute_statistic(path, BinnedStatistic(edges=edges), checkpoint=checkpoint)
    edges[1000] += 1e-12
    with pytest.raises(sp.StreamPCAError, match="made with statistic="):
        compute_statistic(path, BinnedStatistic(edges=edges), checkpoint=checkpoint)
