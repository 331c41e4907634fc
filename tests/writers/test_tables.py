"""Scores written as Parquet and CSV."""

import csv
from functools import partial

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from click.testing import CliRunner

import streampca as sp
from streampca.cli.commands import main
from tests.helpers import run_until_interrupted, snapshot_directory
from tests.sources.tables.samples import FRAME_FACTORIES, IDS, NAMES, WRITERS, X, create_table

MODEL = sp.pca(create_table(), 2)
SCORES = MODEL.transform(X)


def read_scores(path):
    if path.suffix == ".parquet":
        return pq.read_table(path, partitioning=None).to_pandas()
    return pd.read_csv(path, sep="," if path.suffix == ".csv" else "\t")


def assert_scores_written(path, rows=slice(None), keep="id"):
    frame = read_scores(path)
    assert list(frame) == [keep] * bool(keep) + ["PC1", "PC2"]
    if keep:
        assert list(frame.pop(keep)) == list(np.array(IDS)[rows])
    np.testing.assert_allclose(frame, SCORES[rows], atol=1e-12)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("out", ["s.parquet", "s.csv"])
def test_row_order_and_ids_are_preserved(name, out, tmp_path):
    WRITERS[name](create_table(), tmp_path / name)
    MODEL.transform(tmp_path / name, tmp_path / out, keep="id", workers=2, rows=slice(5, None, 3))
    assert_scores_written(tmp_path / out, slice(5, None, 3))
    assert {path.name for path in tmp_path.iterdir()} == {name, out}


@pytest.mark.parametrize("library", FRAME_FACTORIES)
def test_frames_and_streams(library, tmp_path):
    MODEL.transform(
        FRAME_FACTORIES[library](create_table()), out := tmp_path / "s.parquet", keep=["id", "id"]
    )
    assert_scores_written(out)
    batches = (
        FRAME_FACTORIES[library](create_table().slice(start, 300)) for start in (0, 300, 600)
    )
    MODEL.transform(batches, out := tmp_path / "s.tsv", keep="id")
    assert_scores_written(out)


@pytest.mark.parametrize("id_type", [pl.String, pl.Categorical])
def test_polars_string_and_categorical_ids(id_type, tmp_path):
    pl.from_arrow(create_table()).cast({"id": id_type}).write_ipc(data := tmp_path / "t.arrow")
    MODEL.transform(data, tmp_path / "s.parquet", keep="id", rows=slice(0, None, 2))
    assert_scores_written(tmp_path / "s.parquet", slice(0, None, 2))


def test_keep_from_index_dask_frame_and_array(tmp_path):
    frame, out = create_table().to_pandas(), tmp_path / "s.csv"
    for source in frame.set_index("id"), dd.from_pandas(frame, npartitions=4):
        MODEL.transform(source, out, keep="id")
        assert_scores_written(out)
    MODEL.transform(X, out)
    assert_scores_written(out, keep=None)
    MODEL.transform(X, out, keep=3, dtype="float16")
    np.testing.assert_allclose(read_scores(out)["3"], X[:, 3], rtol=1e-15)
    MODEL.transform(X, out, rows=slice(0))
    assert read_scores(out).shape == (0, 2)


def write_hive_directory(directory):
    for year in range(3):
        (partition := directory / f"year={year}").mkdir(parents=True)
        pq.write_table(
            create_table().slice(300 * year, 300), partition / "part.parquet", row_group_size=50
        )
    return directory


@pytest.mark.parametrize(("name", "suffix"), [("s.csv", "csv"), ("s", "parquet")])
def test_directory_input_gives_one_output_per_file(name, suffix, tmp_path):
    data, out = write_hive_directory(tmp_path / "data"), tmp_path / name
    pq.write_table(create_table().slice(0, 0), data / "empty.parquet")
    MODEL.transform(data, out, keep=["year", "a"])
    assert read_scores(out / "year=2" / f"part.{suffix}")["year"].astype(int).eq(2).all()
    sp.save(MODEL, model := tmp_path / "m.npz")
    arguments = ["transform", str(model), str(data), "-o", str(out), "--keep", "id"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    for year in range(3):
        assert_scores_written(
            out / f"year={year}" / f"part.{suffix}", slice(300 * year, 300 * year + 300)
        )
    assert read_scores(out / f"empty.{suffix}").shape == (0, 3)
    MODEL.transform(data / "*" / "*.parquet", tmp_path / "all.parquet", keep="id")
    assert_scores_written(tmp_path / "all.parquet")


def test_zarr_group_gives_single_output_file(tmp_path):
    zarr.open_group(tmp_path / "g.zarr").create_array("x", data=X)
    MODEL.transform(tmp_path / "g.zarr", tmp_path / "s.csv")
    assert_scores_written(tmp_path / "s.csv", keep=None)


def test_remote_outputs(tmp_path):
    memory, data = fsspec.filesystem("memory"), write_hive_directory(tmp_path / "data")
    for _ in range(2):
        MODEL.transform(data, "memory://tables/directory.parquet", keep="id")
    MODEL.transform(create_table(), "memory://tables/s.csv", keep="id")
    memory.get("/tables/", f"{tmp_path}/downloaded/", recursive=True)
    assert len(memory.find("/tables")) == 5
    memory.rm("/tables", recursive=True)
    assert_scores_written(tmp_path / "downloaded" / "s.csv")
    assert_scores_written(
        tmp_path / "downloaded/directory.parquet/year=1/part.parquet", slice(300, 600)
    )


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", 'a,"b"\nc', "-5", "007"]
    data = create_table(X[:9], texts).rename_columns(["=id", *NAMES])
    data = data.append_column("kind", pa.array(texts).dictionary_encode())
    MODEL.transform(data, tmp_path / "s.csv", keep=["=id", "kind"])
    with open(tmp_path / "s.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=id", "kind", "PC1", "PC2"]
    escaped = ["'" + text for text in texts[:6]] + texts[6:]
    assert [row[:2] for row in rows] == [[text, text] for text in escaped]
    np.testing.assert_array_equal([[*map(float, row[2:])] for row in rows], MODEL.transform(data))
    MODEL.transform(data, tmp_path / "s.parquet", keep="=id")
    assert list(read_scores(tmp_path / "s.parquet")["=id"]) == texts


@pytest.mark.parametrize(
    ("source", "out", "keep", "message"),
    [
        ("t.csv", "t.csv", None, "is also an input"),
        ("data", "data/s.parquet", None, "is also an input"),
        ("data", "old.csv", None, "old.csv is a file"),
        ("data", "existing.parquet", None, "holds notes.txt"),
        ("t.csv", "existing.parquet", None, "is a directory"),
        ("bad.csv", "old.csv", "id", "'oops' at row 900"),
        ("t.csv", "old.csv", "idd", "t.csv, keep names 'idd'"),
        ("t.csv", "s.npy", "id", "keep needs a .parquet or .csv"),
        ("t.csv", None, "id", "pass out="),
        ("conflicting.parquet", "old.csv", "PC1", "also the name of a score"),
        ("conflicting.parquet", "old.csv", "tags", "'tags' holds list"),
    ],
)
def test_error_leaves_files_unchanged(source, out, keep, message, tmp_path):
    write_hive_directory(tmp_path / "data")
    WRITERS["t.csv"](create_table(), tmp_path / "t.csv")
    (tmp_path / "bad.csv").write_text((tmp_path / "t.csv").read_text() + "r,1,oops,2,3\n")
    conflicting = create_table().append_column("PC1", [IDS]).append_column("tags", [[["x"]] * 900])
    pq.write_table(conflicting, tmp_path / "conflicting.parquet")
    (tmp_path / "old.csv").write_text("old")
    (tmp_path / "existing.parquet").mkdir()
    (tmp_path / "existing.parquet" / "notes.txt").write_text("existing")
    before = snapshot_directory(tmp_path)
    with pytest.raises(sp.StreamPCAError, match=message):
        MODEL.transform(tmp_path / source, out and tmp_path / out, keep=keep)
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("name", ["s.parquet", "s.csv"])
def test_resume_from_checkpoint(name, tmp_path, monkeypatch):
    WRITERS["t.parquet"](create_table(), data := tmp_path / "t.parquet")
    options = {"checkpoint": tmp_path / "c.npz", "workers": 1}
    transform = partial(MODEL.transform, data, tmp_path / name, **options)
    run_until_interrupted(monkeypatch, partial(transform, keep="id"), 600)
    assert not (tmp_path / name).exists()
    with pytest.raises(sp.StreamPCAError, match="was made with keep"):
        transform(keep="a")
    row_counts = []
    monkeypatch.setattr(
        "streampca.execution.progress.ProgressTracker.advance", lambda _, n: row_counts.append(n)
    )
    transform(keep="id")
    assert sum(row_counts) <= 400
    assert_scores_written(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {name, data.name}
