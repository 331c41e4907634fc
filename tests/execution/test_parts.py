"""The ``part`` option, and the checks that a merge neither repeats nor omits rows."""

import shutil

import numpy as np
import pytest
import xarray as xr
import zarr

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, open_counting_array, write_zarr

X = create_rows(offset=1e9)


@pytest.fixture
def path(tmp_path):
    return write_zarr(tmp_path / "x.zarr", X, (32, 4))


@pytest.mark.parametrize("part_count", [1, 3, 16, 40])
@pytest.mark.parametrize("rows", [slice(None), slice(7, 700, 3)])
def test_merged_parts_equal_the_whole(path, tmp_path, part_count, rows):
    other = create_rows(333, offset=1e9, seed=1)
    np.save(tmp_path / "y.npy", other)
    parts = [sp.accumulate(tmp_path, part=(i, part_count), rows=rows) for i in range(part_count)]
    assert_moments_match(sp.merge(parts[::-1]), np.r_[X, other][rows])


def test_part_count_may_exceed_row_count():
    assert_moments_match(sp.merge(sp.accumulate(X[:3], part=(i, 7)) for i in range(7)), X[:3])


def test_parts_share_no_chunk(path):
    array, reads = open_counting_array(path)
    for index in range(5):
        sp.accumulate(array, part=(index, 5))
    assert len(reads) == len(set(reads)) == 32


def test_merge_error_names_missing_parts(path):
    parts = [sp.accumulate(path, part=(i, 5)) for i in (0, 1, 3)]
    with pytest.raises(
        sp.StreamPCAError, match=r"parts 2/5, 4/5.*rows 192:288, 384:500 of .*x.zarr"
    ):
        sp.merge(parts)
    incomplete = sp.merge(parts, allow_gaps=True)
    assert_moments_match(
        sp.merge([incomplete, *(sp.accumulate(path, part=(i, 5)) for i in (2, 4))]), X
    )


def test_merge_error_names_missing_rows(path):
    slices = [sp.accumulate(path, rows=slice(start, start + 100)) for start in (0, 100, 300)]
    assert sp.merge(slices[:2]).count == 200
    with pytest.raises(sp.StreamPCAError, match="rows 200:300"):
        sp.merge(slices)


def test_overlap_is_refused_for_any_alias_of_a_path(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.zarr").symlink_to(path)
    first = sp.accumulate(path, rows=slice(300))
    for alias in "x.zarr", "./x.zarr/", "link.zarr", f"file://{path}", zarr.open_array("x.zarr"):
        with pytest.raises(sp.StreamPCAError, match="both hold rows 250:300 of .*x.zarr"):
            first + sp.accumulate(alias, rows=slice(250, None))
    with pytest.raises(sp.StreamPCAError, match="overlap"):
        sp.merge([first, first], allow_gaps=True)


def test_interleaved_rows_do_not_overlap(path):
    even, odd, third = (
        sp.accumulate(path, rows=slice(a, None, b)) for a, b in [(0, 2), (1, 2), (0, 3)]
    )
    assert_moments_match(sp.merge([even, odd]), X)
    with pytest.raises(sp.StreamPCAError, match="84 of the rows"):
        even + third


def test_copied_source_is_refused(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy.zarr")
    with pytest.raises(sp.StreamPCAError, match="x.zarr and .*copy.zarr have the same fingerprint"):
        sp.accumulate(path) + sp.accumulate(copy, workers=2)


def test_models_with_equal_options_merge_into_a_model():
    merged = sp.merge(sp.pca(part, 2, ddof=1) for part in np.split(X, 2))
    np.testing.assert_allclose(merged.variances, sp.pca(X, 2, ddof=1).variances, rtol=1e-14)


def test_states_on_the_same_grid_in_another_order_are_aligned():
    values = create_rows(60, 12).reshape(60, 3, 4)
    field = xr.DataArray(values, {"lat": [-10, 0, 10], "lon": [0, 1, 2, 3]}, ("time", "lat", "lon"))
    reordered = field[30:, ::-1].transpose("time", "lon", "lat")
    assert_moments_match(sp.accumulate(field[:30]) + sp.accumulate(reordered), values)
    with pytest.raises(sp.StreamPCAError, match="lat"):
        sp.accumulate(field) + sp.accumulate(field.assign_coords(lat=[5, 6, 7]))
