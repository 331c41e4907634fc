"""Unwritten regions that span several chunks, or that are not aligned with them."""

import dask.array as da
import numpy as np
import pytest
import zarr

import streampca as sp
from tests.helpers import assert_moments_match, create_rows

pytestmark = pytest.mark.usefixtures("disable_settle_delay")
X = create_rows(200, 4, offset=100)
# Eight zero rows are evidence for 80 whole rows, and one zero row is evidence for those eight.
SPARSE = X * ~np.isin(np.arange(200), [3, *range(23, 31)])[:, None]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_store(row_count, chunks, **options):
    return zarr.create_array("a.zarr", shape=(row_count, 4), dtype="f8", chunks=chunks, **options)


@pytest.mark.parametrize("chunks", [(20, 4), (20, 1)])
def test_trailing_evidence_is_a_tenth_of_the_whole_run(chunks):
    array = create_store(140, chunks)
    array[:60] = SPARSE[:60]
    assert_moments_match(sp.accumulate("a.zarr"), array[...])
    for row_count in 141, 400:
        array.resize((row_count, 4))
        for source in "a.zarr", da.from_zarr("a.zarr") + 0:
            with pytest.raises(sp.StreamPCAError, match=f"rows 60:{row_count}"):
                sp.accumulate(source)
    assert_moments_match(sp.update("m.npz", "a.zarr"), SPARSE[:60])


def test_empty_tiles_are_no_evidence_for_many_unwritten_images():
    array = zarr.create_array("a.zarr", shape=(20, 16, 16), dtype="f8", chunks=(1, 8, 8))
    array[:4, 2:5, 2:5] = X[:9].reshape(4, 3, 3)
    with pytest.raises(sp.StreamPCAError, match="rows 4:20"):
        sp.accumulate("a.zarr")


@pytest.mark.parametrize("chunks", [(20, 4), (20, 1)])
@pytest.mark.parametrize("stop", [140, 141, 180])
def test_update_needs_evidence_for_the_whole_absent_run(chunks, stop):
    array = create_store(200, chunks)
    array[:60], array[stop:] = SPARSE[:60], SPARSE[stop:]
    if stop == 140:
        assert_moments_match(sp.update("m.npz", "a.zarr"), array[...])
    else:
        with pytest.raises(sp.StreamPCAError, match=f"rows 60:{stop}"):
            sp.update("m.npz", "a.zarr")


@pytest.mark.parametrize(
    "options", [{"chunks": (20, 4)}, {"chunks": (20, 2)}, {"chunks": (20, 4), "shards": (100, 4)}]
)
def test_skip_excludes_fill_rows_adjacent_to_an_absent_chunk(options):
    x = X.copy()
    # Zero rows that are not adjacent to an absent chunk are data.
    x[15:25] = 0
    array = create_store(200, **options)
    array[:50], array[103:150] = x[:50], x[103:150]
    expected = np.r_[x[:50], x[103:150]]
    for workers in 1, 3:
        model = sp.pca("a.zarr", 2, absent="skip", workers=workers)
        assert_moments_match(model, expected)
    assert np.isfinite(model.transform("a.zarr")[:, 0]).sum() == len(expected)
    sp.save(model, "m.npz")
    assert_moments_match(sp.update("m.npz", "a.zarr", verify=True), expected)
