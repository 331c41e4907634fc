"""A listing holds each row once, and never omits a data file silently."""

import gzip
import os

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from streampca.filesystem.location import Location
from streampca.sources.listing import find_files, would_be_listed
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(40, 3)
FIRST, SECOND = (pd.DataFrame(part, columns=[*"abc"]) for part in (X[:20], X[20:]))


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d").mkdir()
    return tmp_path / "d"


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            FIRST.to_parquet(directory / name)
        elif name.endswith(".arrow"):
            FIRST.to_feather(directory / name)
        else:
            (directory / name).write_text("{}")


@pytest.mark.parametrize(
    ("layout", "names", "sources"),
    [
        ("Delta Lake", ["_delta_log/0.json", "a.parquet"], ["d", "d/*.parquet", ".", "*"]),
        ("Delta Lake", ["_delta_log/0.json", "k=1/a.parquet"], ["d/k=1", "d/**/*.parquet"]),
        ("Iceberg", ["metadata/v1.metadata.json", "data/a.parquet"], ["d", "d/data", "d/data/*"]),
        ("Hudi", [".hoodie/hoodie.properties", "a.parquet"], ["d"]),
        ("Hugging Face", ["dataset_info.json", "data-0.arrow", "cache-1.arrow"], ["d", "d/*"]),
        ("Hugging Face", ["dataset_dict.json", "train/data-0.arrow"], ["d"]),
    ],
)
def test_managed_layout_is_rejected(data_directory, layout, names, sources):
    create_files(data_directory, *names)
    for source in sources:
        with pytest.raises(sp.StreamPCAError, match=f"has the {layout} layout.* update cannot"):
            sp.accumulate(source)
    assert_moments_match(sp.accumulate([f"d/{names[1]}"]), X[:20])


def test_glob_selects_current_hugging_face_files(data_directory):
    create_files(data_directory, "dataset_info.json", "data-0.arrow", "cache-1.arrow")
    assert_moments_match(sp.accumulate("d/data-*.arrow"), X[:20])


@pytest.mark.parametrize("source", ["d", "d/*", "d/**", ["d/000000_0.parquet", "d/000001_0"]])
def test_file_without_suffix_is_read(data_directory, source, caplog):
    create_files(data_directory, "000000_0.parquet", "_SUCCESS", "LICENSE", "metadata/notes.json")
    SECOND.to_parquet("d/000001_0")
    assert_moments_match(sp.accumulate(source), X)
    assert not caplog.text


@pytest.mark.parametrize(
    ("write", "listed", "other"),
    [
        ("to_parquet", "a.parquet", "part-1.c000"),
        ("to_csv", "a.csv", "a.csv.1"),
        ("to_csv", "a.csv", "a.csv.2.gz"),
        ("to_csv", "a.csv", "000001_0"),
        ("to_csv", "a.csv", "b.txt"),
    ],
)
def test_data_file_with_unknown_suffix_is_rejected(write, listed, other):
    getattr(FIRST, write)(f"d/{listed}")
    getattr(SECOND, write)(f"d/{other}")
    with pytest.raises(sp.StreamPCAError, match=f"{other} holds .* data"):
        sp.accumulate("d")


@pytest.mark.parametrize("name", ["b.parquet.tmp", "a.parquet.bak", "_b.parquet", "b.orc"])
def test_skipped_data_file_is_reported(name, caplog):
    FIRST.to_parquet("d/a.parquet")
    SECOND.to_parquet(f"d/{name}")
    assert_moments_match(sp.accumulate("d"), X[:20])
    assert f"Not read from d: d/{name} (" in caplog.text


def test_skipped_arrays_and_text_are_reported(caplog):
    np.save("d/a.npy", X)
    np.savez("d/b.npz", X)
    np.savetxt("d/c.txt", X)
    sp.save(sp.accumulate(X), "d/model.npz")
    assert_moments_match(sp.accumulate("d"), X)
    assert [name in caplog.text for name in ("b.npz", "c.txt", "model")] == [True, True, False]


@pytest.mark.parametrize("source", ["d", "d/*", "d/*/*.parquet", "d/**/*.parquet"])
def test_directory_that_cannot_be_listed_is_an_error(data_directory, source, monkeypatch):
    create_files(data_directory, "one/a.parquet", "two/b.parquet")
    scandir = os.scandir

    def deny_access(path):
        if str(path).endswith("two"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    with pytest.raises(sp.StreamPCAError, match="d/two: Permission denied"):
        sp.accumulate(source)
    assert sp.accumulate("d/o*/*.parquet").count == 20


@pytest.mark.parametrize("name", ["a.csv.gz", "hard.csv", "symbolic.csv"])
def test_same_rows_twice_are_rejected(data_directory, name):
    FIRST.to_csv(original := data_directory / "a.csv", index=False)
    if name == "a.csv.gz":
        (data_directory / name).write_bytes(gzip.compress(original.read_bytes()))
    else:
        (os.link if name == "hard.csv" else os.symlink)(original, data_directory / name)
    for source in "d", "d/*", ["d/a.csv", f"d/{name}"]:
        with pytest.raises(sp.StreamPCAError, match="counted twice"):
            sp.accumulate(source)
        with pytest.raises(sp.StreamPCAError, match="counted twice"):
            sp.update("m.npz", source)
    assert not os.path.exists("m.npz")


def test_converted_copy_is_rejected():
    np.save("d/a.npy", X)
    write_zarr("d/a.zarr", X)
    with pytest.raises(sp.StreamPCAError, match="a.npy and d/a.zarr differ only in their suffix"):
        sp.accumulate("d")


@pytest.mark.parametrize("source", ["d", "d/*.npy", "d/*", "d/**/*.npy", "d/s?b", "link", "e"])
@pytest.mark.parametrize(
    "name", ["d/x.npy", "d/sub/x.npy", "d/_x.npy", "d/.c/x.npy", "d/x.npz", "d/a.zarr/x.npy"]
)
def test_would_be_listed_agrees_with_listing(tmp_path, source, name):
    write_zarr("d/a.zarr", X)
    os.mkdir("e")
    os.symlink("d", "link")
    predicted = would_be_listed(Location.parse(source), Location.parse(name))
    create_files(tmp_path, name)
    listed = [file.location.canonical_name for file in find_files(Location.parse(source))]
    assert predicted == (os.path.realpath(name) in listed)


def test_store_without_root_metadata_is_searched():
    write_zarr("d/a.zarr/group/array", X)
    assert_moments_match(sp.accumulate("d/a.zarr"), X)


@pytest.mark.parametrize("source", ["d", "d/**/*.npy"])
def test_link_cycle_is_rejected(source):
    np.save("d/a.npy", X)
    os.symlink(".", "d/loop")
    with pytest.raises(sp.StreamPCAError, match="loop is a symbolic link .* counted twice"):
        sp.accumulate(source)


def test_remote_glob_reports_listing_error(monkeypatch):
    from fsspec.implementations.memory import MemoryFileSystem

    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    FIRST.to_parquet("memory://d/one/a.parquet")
    SECOND.to_parquet("memory://d/two/b.parquet")
    assert_moments_match(sp.accumulate("memory://d/*/*.parquet"), X)
    list_directory = MemoryFileSystem.ls

    def deny_access(self, path, **options):
        if path.endswith("two"):
            raise PermissionError(13, "Permission denied")
        return list_directory(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", deny_access)
    with pytest.raises(sp.StreamPCAError, match="Permission denied"):
        sp.accumulate("memory://d/*/*.parquet")
