"""Sources that are modified, removed, compacted or moved between updates."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr

import streampca as sp
from streampca.execution.progress import ProgressTracker
from streampca.sources.discovery import SourceOpener
from tests.helpers import (
    assert_moments_match,
    create_rows,
    invoke_cli,
    open_counting_array,
    write_zarr,
)
from tests.incremental.rows import X, assert_refused, write_parquet

pytestmark = pytest.mark.usefixtures("disable_settle_delay")
DAYS = np.split(create_rows(4000, offset=1e9), 4)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "days").mkdir()
    return tmp_path / "days"


@pytest.fixture
def followed(directory, state_path):
    for index in range(3):
        write_parquet(directory / f"{index}.parquet", DAYS[index])
    sp.update(state_path, directory)
    return directory


@pytest.fixture
def read_counts(monkeypatch):
    counts = []
    monkeypatch.setattr(ProgressTracker, "advance", lambda _, row_count: counts.append(row_count))
    return counts


def edit_rows(rows, index):
    rows = rows.copy()
    rows[index] += 1000
    return rows


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_compaction_is_refused_or_replaced(followed, state_path, pattern):
    write_parquet(followed / "compacted.parquet", np.r_[DAYS[0], DAYS[1]][::-1])
    for index in range(2):
        (followed / f"{index}.parquet").unlink()
    message = r'0.parquet.*1.parquet were removed.*on_change="replace".*on_change="keep"'
    assert_refused(state_path, followed / pattern, message)
    model = sp.update(state_path, followed / pattern, on_change="replace")
    assert_moments_match(model, np.concatenate(DAYS[:3]))


@pytest.mark.parametrize(("on_change", "first_day"), [("keep", 0), ("replace", 1)])
def test_retention_needs_a_choice_that_is_saved(followed, state_path, on_change, first_day):
    (followed / "0.parquet").unlink()
    write_parquet(followed / "3.parquet", DAYS[3])
    assert_refused(state_path, followed, "0.parquet was removed")
    result = invoke_cli(f"update {state_path} {followed} --on-change {on_change}")
    assert "Added 1,000 new rows" in result.stdout
    assert_moments_match(sp.load(state_path), np.concatenate(DAYS[first_day:]))
    (followed / "1.parquet").unlink()
    assert_moments_match(sp.update(state_path, followed), np.concatenate(DAYS[2 * first_day :]))


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (2000, 4)}], ids=str)
def test_edited_chunk_is_refused_or_replaced(tmp_path, state_path, layout):
    x = create_rows(10_000, 4)
    path = write_zarr(tmp_path / "x.zarr", x, (1000, 4), **layout)
    sp.save(sp.pca(path), state_path)
    x = edit_rows(x, slice(2100, 2200))
    zarr.open_array(path)[2100:2200] = x[2100:2200]
    for on_change in None, "keep":
        assert_refused(state_path, path, "x.zarr have been rewritten", on_change=on_change)
    assert_moments_match(sp.update(state_path, path, on_change="replace"), x)


@pytest.mark.parametrize("solver", ["scatter", "gram"])
def test_completed_checkpoint_of_edited_data_starts_again(tmp_path, solver, caplog):
    path = write_zarr(tmp_path / "x.zarr", X[:640])
    options = {"checkpoint": tmp_path / "run.npz", "solver": solver}
    sp.pca(path, 2, **options)
    zarr.open_array(path)[150:160] += 1000
    expected = sp.pca(zarr.open_array(path)[:], 2).variances
    np.testing.assert_allclose(sp.pca(path, 2, **options).variances, expected, rtol=1e-9)
    assert "starts again" in caplog.text


@pytest.mark.parametrize("convert", [lambda frame: frame, lambda frame: frame.to_numpy()])
def test_file_that_was_fitted_in_memory_is_refused(directory, state_path, convert):
    path = write_parquet(directory / "0.parquet", DAYS[0])
    moments = sp.accumulate(convert(pd.read_parquet(path)))
    sp.save(moments, state_path)
    assert_refused(state_path, path, "took from memory")
    other_path = write_parquet(directory / "1.parquet", DAYS[1])
    assert_moments_match(sp.update(state_path, other_path), np.r_[DAYS[0], DAYS[1]])
    assert_refused(state_path, directory, "took from memory")
    assert (moments + moments).count == (moments + sp.accumulate(path)).count == 2000


def test_equal_sampled_rows_identify_no_move(directory, state_path):
    first, second = np.zeros((2, 1000, 6))
    first[300:320], second[700:720] = X[:20] - 1e9, X[20:40] - 1e9
    np.save(directory / "a.npy", first)
    sp.update(state_path, directory, on_change="keep", rows=slice(1000))
    (directory / "a.npy").rename(directory / "renamed.npy")
    assert_moments_match(sp.update(state_path, directory, rows=slice(1000)), first)
    (directory / "renamed.npy").unlink()
    np.save(directory / "b.npy", second)
    assert_moments_match(sp.update(state_path, directory, rows=slice(1000)), np.r_[first, second])


@pytest.mark.parametrize("new_row_count", [20, 500])
def test_rotated_file_is_counted_once(directory, state_path, new_row_count):
    def write_csv(rows):
        pd.DataFrame(rows, columns=list("abcdef")).to_csv(directory / "current.csv", index=False)

    write_csv(X[:200])
    sp.update(state_path, directory)
    write_csv(X[:300])
    (directory / "current.csv").rename(directory / "day1.csv")
    write_csv(X[300 : 300 + new_row_count])
    for _ in range(2):
        assert_moments_match(sp.update(state_path, directory), X[: 300 + new_row_count])


def test_additional_column_is_ignored_after_a_column_selection(directory, state_path):
    write_parquet(directory / "0.parquet", X[:500, :5])
    sp.update(state_path, directory, columns=list("abcde"))
    write_parquet(directory / "1.parquet", X[500:])
    assert_moments_match(sp.update(state_path, directory), X[:, :5])


def test_recent_correction_reads_few_rows(directory, state_path, read_counts, monkeypatch):
    x = create_rows(365 * 20, offset=1e9)
    for day, rows in enumerate(np.split(x, 365)):
        np.save(directory / f"{day}.npy", rows)
    sp.update(state_path, directory, on_change="replace")
    x = edit_rows(x, 340 * 20)
    np.save(directory / "340.npy", x[340 * 20 : 341 * 20])
    read_counts.clear()
    assert_moments_match(sp.update(state_path, directory), x)
    assert 20 <= sum(read_counts) < len(x) / 10
    monkeypatch.setattr(SourceOpener, "_open_file", None)
    assert_moments_match(sp.update(state_path, directory), x)


def test_store_with_nothing_new_is_not_read(fitted_store, state_path):
    array, reads = open_counting_array(fitted_store[0])
    fitted_store[1].attrs["updated"] = "today"
    assert_moments_match(sp.update(state_path, array), X[:300])
    assert reads == []


def test_edit_in_partial_chunk_is_detected_with_an_append(fitted_store, state_path):
    path, array = fitted_store
    array[270] += 1
    array.append(X[300:400])
    assert_refused(state_path, path, "some of its rows 256:300 have changed")
    assert_moments_match(sp.update(state_path, path, on_change="replace"), array[:])


def test_changed_scale_is_detected(tmp_path, state_path):
    x = np.arange(1, 1281, dtype="i2").reshape(640, 2)
    path = write_zarr(tmp_path / "x.zarr", x)
    sp.update(state_path, path)
    zarr.open_array(path).attrs["scale_factor"] = 0.5
    assert_refused(state_path, path, "rewritten")
    assert_moments_match(sp.update(state_path, path, on_change="replace"), x / 2)


def test_lost_chunk_is_refused_under_replace(fitted_store, state_path):
    (fitted_store[0] / "c/1/0").unlink()
    assert_refused(state_path, fitted_store[0], "not stored", on_change="replace")


def test_edited_weights_are_detected(tmp_path, state_path):
    weights = np.arange(1000.0) + 1
    path, weight_path = write_zarr(tmp_path / "x.zarr", X), write_zarr(tmp_path / "w.zarr", weights)
    sp.update(state_path, path, weights=weight_path)
    zarr.open_array(weight_path)[200] = weights[200] = 5000
    assert_refused(state_path, path, "rewritten")
    assert_moments_match(sp.update(state_path, path, on_change="replace"), X, weights)


def test_verify_detects_edit_in_grown_file(tmp_path, state_path):
    np.save(path := tmp_path / "x.npy", X[:500])
    sp.update(state_path, path)
    np.save(path, x := edit_rows(X, 200))
    assert_refused(state_path, path, "rewritten", verify=True)
    assert_moments_match(sp.update(state_path, path, verify=True, on_change="replace"), x)


@pytest.mark.parametrize("window_options", [{"window": 1500}, {"half_life": 700}], ids=str)
def test_ordered_state_accepts_touch_and_restarts_after_edit(directory, state_path, window_options):
    for index in range(3):
        path = write_parquet(directory / f"{index}.parquet", DAYS[index])
    sp.update(state_path, directory, **window_options)
    os.utime(path)
    sp.update(state_path, directory)
    write_parquet(path, edited := edit_rows(DAYS[2], 500))
    assert_refused(state_path, directory, "2.parquet has been rewritten")
    expected = sp.Accumulator(**window_options).update(np.r_[DAYS[0], DAYS[1], edited]).moments
    moments = sp.update(state_path, directory, on_change="replace").moments
    np.testing.assert_allclose(moments.covariance(), expected.covariance(), rtol=1e-12)


def test_replace_refuses_an_empty_listing(followed, state_path):
    shutil.rmtree(followed)
    followed.mkdir()
    assert_refused(state_path, followed, "lists no data file", on_change="replace")


def test_replace_reads_unnamed_sources_of_a_segment_or_refuses(followed, state_path):
    path = write_parquet(followed / "2.parquet", edited := edit_rows(DAYS[2], 0))
    (followed / "0.parquet").rename(followed / ".hidden")
    assert_refused(state_path, path, "0.parquet, which this update cannot", on_change="replace")
    (followed / ".hidden").rename(followed / "0.parquet")
    model = sp.update(state_path, path, on_change="replace")
    assert_moments_match(model, np.r_[DAYS[0], DAYS[1], edited])


def test_replace_keeps_rows_from_memory(directory, state_path):
    sp.save(sp.accumulate(DAYS[0]), state_path)
    for rows in DAYS[1], DAYS[2]:
        write_parquet(directory / "a.parquet", rows)
        moments = sp.update(state_path, directory, on_change="replace")
        assert_moments_match(moments, np.r_[DAYS[0], rows])


def test_removed_path_can_be_reused_under_keep(followed, state_path):
    (followed / "0.parquet").unlink()
    sp.update(state_path, followed, on_change="keep")
    write_parquet(followed / "0.parquet", DAYS[3])
    assert_moments_match(sp.update(state_path, followed), np.concatenate(DAYS))


def test_removed_symbolic_link_is_a_removed_file(followed, state_path, tmp_path):
    (followed / "link.parquet").symlink_to(write_parquet(tmp_path / "3.parquet", DAYS[3]))
    sp.update(state_path, followed)
    (followed / "link.parquet").unlink()
    assert_refused(state_path, followed, "3.parquet was removed")


@pytest.mark.parametrize("missing", ["drop", "mean", "drop_columns"])
def test_segments_with_missing_values_are_recomputed(directory, state_path, missing):
    x = X - 1e9
    x[5:700:9, 2] = np.nan
    for index, rows in enumerate(np.split(x, 20)):
        np.save(directory / f"{index}.npy", rows)
    sp.update(state_path, directory, missing=missing)
    os.utime(directory / "3.npy")
    sp.update(state_path, directory)
    (directory / "19.npy").unlink()
    moments = sp.update(state_path, directory, on_change="replace").moments
    expected = sp.accumulate(x[:950], missing=missing)
    assert (moments.count, moments.dropped) == (expected.count, expected.dropped)
    np.testing.assert_allclose(moments.covariance(), expected.covariance(), atol=1e-13)


def test_cursor_accepts_touch_and_refuses_edit(followed, tmp_path):
    model, cursor = sp.pca(followed, 2), tmp_path / "cursor.npz"
    assert model.odd_rows(followed, since=cursor).count == 3000
    os.utime(followed / "1.parquet")
    assert model.odd_rows(followed, since=cursor).count == 0
    write_parquet(followed / "1.parquet", edit_rows(DAYS[1], (500, 4)))
    with pytest.raises(sp.StreamPCAError, match="1.parquet has been rewritten"):
        model.odd_rows(followed, since=cursor)


@pytest.mark.parametrize("options", [{"absent": "skip"}, {"rows": slice(500)}], ids=str)
def test_touched_fill_rows_are_read_as_before(fitted_store, state_path, options):
    path, array = fitted_store
    x = X[:500].copy()
    x[330:350] = x[470:480] = 0
    array.append(x[300:])
    count = sp.update(state_path, path, **options).count
    for file in path.rglob("*"):
        os.utime(file)
    assert sp.update(state_path, path).count == count == (470 if "absent" in options else 500)


def test_unreadable_segment_of_a_fit_is_checked_by_sampled_rows(followed, state_path, caplog):
    sp.save(sp.accumulate(followed), state_path)
    (followed / "0.parquet").unlink()
    os.utime(followed / "1.parquet")
    assert_moments_match(
        sp.update(state_path, followed, on_change="keep"), np.concatenate(DAYS[:3])
    )
    assert "1.parquet was checked only by sampled rows" in caplog.text
    write_parquet(followed / "1.parquet", edit_rows(DAYS[1], 0))
    assert_refused(state_path, followed, "1.parquet has been rewritten")


@pytest.mark.parametrize("window_options", [{}, {"window": 3000}], ids=str)
def test_swapped_column_names_are_detected(followed, tmp_path, window_options):
    sp.update(path := tmp_path / "other.npz", followed, **window_options)
    write_parquet(followed / "1.parquet", DAYS[1], "bacdef")
    assert_refused(path, followed, "1.parquet ha.* been rewritten")
