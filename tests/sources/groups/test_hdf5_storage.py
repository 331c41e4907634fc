"""HDF5 data that the library would read as fill values, in each storage layout."""

import h5py
import numpy as np
import pytest

import streampca as sp
from tests.helpers import assert_moments_match, create_rows

ROWS = create_rows(60, 4)


def write_source(path, values, name="x", written_rows=None):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset(name, values.shape, "f8", chunks=(10, 4))
        dataset[:written_rows] = values[:written_rows]


def write_virtual(path, regions, fill_value=0):
    layout = h5py.VirtualLayout(ROWS.shape, "f8")
    for name, region in regions.items():
        layout[region] = h5py.VirtualSource(name, "x", ROWS[region].shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fill_value)
    return path


@pytest.fixture(params=[(np.s_[:30], np.s_[30:]), (np.s_[::2], np.s_[1::2])], ids=str)
def regions(request, tmp_path):
    regions = dict(zip(["a.h5", "b.h5"], request.param, strict=True))
    for name, region in regions.items():
        write_source(tmp_path / name, ROWS[region])
    return regions


def test_complete_virtual_dataset(tmp_path, regions):
    assert_moments_match(sp.accumulate(write_virtual(tmp_path / "v.h5", regions)), ROWS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: write_source(path, ROWS[:30], name="other"),
        lambda path: write_source(path, ROWS[:20]),
        lambda path: write_source(path, ROWS[:30], written_rows=10),
    ],
    ids=["file", "dataset", "truncated", "unwritten"],
)
def test_incomplete_virtual_source_is_refused(tmp_path, regions, damage):
    inner = write_virtual(tmp_path / "v.h5", regions)
    outer = write_virtual(tmp_path / "outer.h5", {"v.h5": np.s_[:]})
    damage(tmp_path / "a.h5")
    for path in inner, outer:
        with pytest.raises(sp.StreamPCAError, match="virtual dataset whose source .*a.h5"):
            sp.accumulate(path)


def test_unmapped_region_is_an_absent_chunk(tmp_path, regions):
    del regions["a.h5"]
    path = write_virtual(tmp_path / "v.h5", regions)
    with pytest.raises(sp.StreamPCAError, match="is not stored"):
        sp.accumulate(path)
    assert_moments_match(sp.accumulate(path, absent="skip"), ROWS[regions["b.h5"]])
    path = write_virtual(tmp_path / "nan.h5", regions, np.nan)
    assert_moments_match(sp.accumulate(path, missing="drop"), ROWS[regions["b.h5"]])


def test_virtual_dataset_with_a_name_pattern(tmp_path):
    for index in range(2):
        write_source(tmp_path / f"part{index}.h5", ROWS[30 * index :][:30])
    space = h5py.h5s.create_simple((0, 4), (h5py.h5s.UNLIMITED, 4))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (30, 1), (30, 4))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((30, 4)))
    with h5py.File(tmp_path / "v.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_DOUBLE, space, dcpl=properties)
    assert_moments_match(sp.accumulate(tmp_path / "v.h5"), ROWS)


def test_absent_chunk_that_is_never_filled_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "x", ROWS.shape, "f8", chunks=(10, 4), fillvalue=np.nan, fill_time="never"
        )
        dataset[10:] = ROWS[10:]
    with pytest.raises(sp.StreamPCAError, match="is not stored"):
        sp.accumulate(tmp_path / "a.h5", missing="drop")


@pytest.mark.parametrize("layout", ["contiguous", "compact", "early", "external"])
@pytest.mark.parametrize("written_rows", [0, 35])
def test_unwritten_rows_are_refused(tmp_path, layout, written_rows):
    properties, options = h5py.h5p.create(h5py.h5p.DATASET_CREATE), {}
    if layout == "compact":
        properties.set_layout(h5py.h5d.COMPACT)
    elif layout == "early":
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        options = {"chunks": (10, 4)}
    elif layout == "external":
        (tmp_path / "raw").write_bytes(bytes(ROWS.nbytes))
        options = {"external": str(tmp_path / "raw")}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", ROWS.shape, "f8", dcpl=properties, **options)
        dataset[:written_rows] = ROWS[:written_rows]
    with pytest.raises(sp.StreamPCAError, match="fill value"):
        sp.accumulate(tmp_path / "a.h5")


def test_update_notices_a_change_behind_an_external_link(tmp_path):
    write_source(tmp_path / "a.h5", ROWS)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("a.h5", "x")
    sp.update(tmp_path / "m.npz", tmp_path / "link.h5", variable="x")
    write_source(tmp_path / "a.h5", ROWS + 1)
    with pytest.raises(sp.StreamPCAError, match="rewritten"):
        sp.update(tmp_path / "m.npz", tmp_path / "link.h5")
