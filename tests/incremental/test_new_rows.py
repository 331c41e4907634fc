import shutil

import numpy as np
import pytest
import zarr

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, open_counting_array, write_zarr
from tests.incremental.rows import X

pytestmark = pytest.mark.usefixtures("disable_settle_delay")


def test_read_count_depends_only_on_new_rows(tmp_path, state_path):
    path = write_zarr(tmp_path / "x.zarr", X[:990], (10, 6))
    sp.save(sp.accumulate(path), state_path)
    zarr.open_array(path).append(X[990:])
    array, reads = open_counting_array(path)
    moments = sp.update(state_path, array)
    assert isinstance(moments, sp.Moments)
    assert_moments_match(moments, X)
    assert len(reads) <= 3 + 2


def test_only_new_files_are_read(tmp_path, state_path, monkeypatch):
    from streampca.sources.arrays.npy import NpySource

    for index in range(9):
        np.save(tmp_path / f"day{index}.npy", X[100 * index :][:100])
    sp.update(state_path, tmp_path / "day*.npy")
    np.save(tmp_path / "day9.npy", X[900:])
    (tmp_path / "day0.npy").unlink()
    read_labels, original = set(), NpySource.read_batches
    monkeypatch.setattr(
        NpySource, "read_batches", lambda s, *a: read_labels.add(s.info.label) or original(s, *a)
    )
    assert_moments_match(sp.update(state_path, tmp_path, on_change="keep"), X)
    assert read_labels == {str(tmp_path / "day9.npy")}


def test_unwritten_rows_after_resize_are_deferred(fitted_store, state_path, caplog):
    path, array = fitted_store
    array.resize((500, 6))
    assert_moments_match(sp.update(state_path, path), X[:300])
    array[300:330] = X[300:330]
    assert_moments_match(sp.update(state_path, path), X[:330])
    assert "last 170 rows (rows 330:500)" in caplog.text
    array[330:] = X[330:500]
    assert_moments_match(sp.update(state_path, path), X[:500])
    assert not sp.load(state_path).moments.manifest.describe_unread_rows()


@pytest.mark.parametrize("absent", [None, "fill", "skip"])
@pytest.mark.parametrize("start", [0, 300])
def test_rows_with_unwritten_column_chunks_are_deferred(tmp_path, state_path, absent, start):
    if start == 0 and absent == "fill":
        start = 290
    path = write_zarr(tmp_path / "x.zarr", X[:start], (64, 3))
    array = zarr.open_array(path)
    sp.update(state_path, path)
    array.resize((310, 6))
    array[start:, :3] = X[start:310, :3]
    for _ in range(2):
        assert sp.update(state_path, path, absent=absent).count == start
    array[start:, 3:] = X[start:310, 3:]
    assert_moments_match(sp.update(state_path, path, absent=absent), X[:310])


def test_absent_chunk_before_newer_rows_is_rejected(fitted_store, state_path):
    path, array = fitted_store
    array.resize((500, 6))
    array[300:320], array[384:] = X[300:320], X[384:500]
    with pytest.raises(sp.StreamPCAError, match=r"rows 320:3\d\d. is not stored"):
        sp.update(state_path, path)
    assert_moments_match(sp.load(state_path), X[:300])
    array[320:384] = X[320:384]
    assert_moments_match(sp.update(state_path, path), X[:500])


@pytest.mark.parametrize("absent", ["fill", "skip"])
def test_fill_rows_between_new_rows_require_absent_policy(fitted_store, state_path, absent):
    path, array = fitted_store
    array.resize((450, 6))
    array.append(X[450:600])
    before = state_path.read_bytes()
    with pytest.raises(sp.StreamPCAError, match=r'rows 300:450.*absent="skip".*absent="fill"'):
        sp.update(state_path, path)
    assert state_path.read_bytes() == before
    expected = array[...] if absent == "fill" else X[np.r_[:300, 450:600]]
    for options in {"absent": absent}, {}:
        assert_moments_match(sp.update(state_path, path, **options), expected)


def test_fill_rows_are_data_if_fit_contained_them(tmp_path, state_path):
    x = X.copy()
    x[np.r_[5:9, 400:420, 999]] = 0
    path = write_zarr(tmp_path / "x.zarr", x[:300])
    sp.save(sp.pca(path), state_path)
    zarr.open_array(path).append(x[300:])
    assert_moments_match(sp.update(state_path, path), x)
    assert_moments_match(sp.update(state_path, path, rows=slice(1000)), x)


def test_constant_fill_columns_do_not_defer_rows(tmp_path, state_path):
    x = X * [1, 1, 1, 0, 0, 0]
    path = write_zarr(tmp_path / "x.zarr", x[:300], (64, 3))
    sp.save(sp.pca(path, absent="fill"), state_path)
    zarr.open_array(path).append(x[300:])
    assert_moments_match(sp.update(state_path, path), x)


def test_unprocessed_rows_may_be_truncated(fitted_store, state_path):
    path, array = fitted_store
    array.resize((500, 6))
    array[300:310] = X[300:310]
    sp.update(state_path, path)
    array.resize((310, 6))
    array.append(X[310:400])
    assert_moments_match(sp.update(state_path, path), X[:400])


def test_incomplete_files_are_deferred(tmp_path, state_path, caplog):
    large_rows = create_rows(40_000, offset=1e9, seed=2)
    np.save(tmp_path / "a.npy", X[:500])
    np.save(tmp_path / "b.npy", X[500:])
    file_bytes = (tmp_path / "b.npy").read_bytes()
    (tmp_path / "b.npy").write_bytes(file_bytes[:5000])
    mapped = np.lib.format.open_memmap(tmp_path / "c.npy", "w+", "f8", large_rows.shape)
    mapped[:100] = large_rows[:100]
    (tmp_path / "d.zarr").mkdir()
    assert_moments_match(sp.update(state_path, tmp_path), np.r_[X[:500], large_rows[:100]])
    assert all(name in caplog.text for name in ("b.npy", "c.npy", "d.zarr"))
    (tmp_path / "b.npy").write_bytes(file_bytes)
    mapped[:] = large_rows
    assert_moments_match(sp.update(state_path, tmp_path), np.r_[X, large_rows])


def test_rows_with_unwritten_weights_are_deferred(tmp_path, state_path):
    weights = np.arange(1000.0) + 1
    path, weight_path = (
        write_zarr(tmp_path / "x.zarr", X),
        write_zarr(tmp_path / "w.zarr", weights[:300]),
    )
    assert_moments_match(sp.update(state_path, path, weights=weight_path), X[:300], weights[:300])
    weight_array = zarr.open_array(weight_path)
    weight_array.resize((1000,))
    weight_array[300:310] = weights[300:310]
    assert_moments_match(sp.update(state_path, path), X[:310], weights[:310])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X[:200], "has shrunk"),
        (X[::-1], "rewritten"),
        (np.r_[X[:299], X[300:]], "rewritten"),
        (X[:, :5], "has 5 features"),
    ],
)
def test_modified_source_is_rejected(fitted_store, state_path, data, message):
    before = state_path.read_bytes()
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.update(state_path, write_zarr(fitted_store[0], data, overwrite=True))
    assert state_path.read_bytes() == before


def test_copied_source_is_rejected_and_moved_source_is_recognized(
    fitted_store, state_path, tmp_path
):
    path, array = fitted_store
    array.append(X[300:])
    new_path = shutil.copytree(path, tmp_path / "new.zarr")
    with pytest.raises(sp.StreamPCAError, match="new.zarr has the same fingerprint as .*x.zarr"):
        sp.update(state_path, new_path)
    shutil.rmtree(path)
    assert_moments_match(sp.update(state_path, new_path), X)
    assert [entry.location for entry in sp.load(state_path).moments.manifest] == [str(new_path)]


def test_files_with_equal_prefix_are_both_added(tmp_path, state_path):
    a, b = np.r_[np.ones((100, 6)), X[:100]], np.r_[np.ones((100, 6)), X[100:200]]
    for name, x in ("a.npy", a), ("b.npy", b):
        np.save(tmp_path / name, x)
        model = sp.update(state_path, tmp_path)
    assert_moments_match(model, np.r_[a, b])
