"""Sources that count as removed or modified although the call does not name their paths."""

import shutil

import numpy as np
import pytest
import zarr

import streampca as sp
from tests.helpers import assert_moments_match, write_zarr
from tests.incremental.rows import X, assert_refused, write_parquet

pytestmark = pytest.mark.usefixtures("disable_settle_delay")
PARTS = np.split(X, 4)


def write_parts(directory, parts=PARTS):
    directory.mkdir(parents=True)
    return [write_parquet(directory / f"{i}.parquet", rows) for i, rows in enumerate(parts)]


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_missing_files_of_moved_directory_are_removed(tmp_path, state_path, pattern):
    write_parts(tmp_path / "old")
    sp.update(state_path, tmp_path / "old" / pattern)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    (moved / "2.parquet").unlink()
    write_parquet(moved / "3.parquet", X[500:][::-1])
    assert_refused(state_path, moved / pattern, "2.parquet.*3.parquet were removed")
    assert_moments_match(sp.update(state_path, moved / pattern, on_change="replace"), X)


@pytest.mark.parametrize("row", [0, 200, 999])
def test_moved_and_edited_store_is_modified(tmp_path, state_path, row):
    sp.update(state_path, path := write_zarr(tmp_path / "a.zarr", X))
    array = zarr.open_array(moved := path.rename(tmp_path / "b.zarr"))
    array[row] += 1
    assert_refused(state_path, moved, "rewritten")
    assert_moments_match(sp.update(state_path, moved, on_change="replace"), array[:])


@pytest.mark.parametrize("pattern", ["", "*.parquet"])
def test_earlier_target_of_symbolic_link_is_removed(tmp_path, state_path, pattern):
    write_parts(tmp_path / "v1")
    write_parts(tmp_path / "v2", np.split(X + 1, 4))
    (link := tmp_path / "current").symlink_to("v1")
    sp.save(sp.accumulate(link / pattern), state_path)
    link.unlink()
    link.symlink_to("v2")
    assert_refused(state_path, link / pattern, "v1/0.parquet.* were removed")
    assert_moments_match(sp.update(state_path, link / pattern, on_change="replace"), X + 1)


@pytest.mark.parametrize("step", [1, -1])
def test_omitted_files_of_a_table_are_removed(tmp_path, state_path, step):
    files = write_parts(tmp_path / "table" / "year=2026")
    (tmp_path / "table" / "_delta_log").mkdir()
    sp.update(state_path, files)
    files[2:] = [write_parquet(files[0].with_name("compacted.parquet"), X[500:][::step])]
    assert_refused(state_path, files, "3.parquet (was|were) removed")
    assert_moments_match(sp.update(state_path, files, on_change="replace"), X)


def test_unrelated_vanished_source_is_kept_and_reported(tmp_path, state_path, caplog):
    write_parts(tmp_path / "january", PARTS[:2])
    write_parts(tmp_path / "february", PARTS[2:])
    sp.update(state_path, tmp_path / "january")
    shutil.rmtree(tmp_path / "january")
    assert_moments_match(sp.update(state_path, tmp_path / "february"), X)
    assert "no longer exist" in caplog.text


def test_kept_rows_stay_under_replace_as_the_refusal_says(tmp_path, state_path):
    files = write_parts(tmp_path / "days")
    for count in 2, 4:
        sp.update(state_path, files[:count], on_change="keep")
    files[0].unlink()
    sp.update(state_path, tmp_path / "days")
    write_parquet(files[3], PARTS[3] + 1)
    assert_refused(state_path, tmp_path / "days", "Rows that earlier updates have kept stay")
    model = sp.update(state_path, tmp_path / "days", on_change="replace")
    assert_moments_match(model, np.r_[X[:750], PARTS[3] + 1])


def test_copied_directory_needs_a_new_state(tmp_path, state_path):
    write_parts(tmp_path / "days")
    sp.update(state_path, tmp_path / "days")
    copy = shutil.copytree(tmp_path / "days", tmp_path / "copy")
    assert_refused(state_path, copy, "pass a new state path to follow the copy")
