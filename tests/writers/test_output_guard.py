"""An output never replaces an input, fitted data or an unrelated dataset."""

import os

import dask.array as da
import dask.dataframe as dd
import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from click.testing import CliRunner

import streampca as sp
from streampca.cli import main
from tests.helpers import create_rows, snapshot_directory, write_zarr

X = create_rows(20, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
DATASET = xr.Dataset({"sst": (("time", "x"), X)})
MODEL = sp.pca(X, 3)
CREATORS = {
    ".zarr": lambda path: write_zarr(path, X),
    ".npy": lambda path: np.save(path, X),
    ".npz": lambda path: np.savez(path, X),
    ".csv": lambda path: FRAME.to_csv(path, index=False),
    ".parquet": FRAME.to_parquet,
    ".nc": lambda path: DATASET.to_netcdf(path, engine="h5netcdf"),
}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def assert_refused(tmp_path, monkeypatch):
    """Assert that a call raises before any pass starts, and changes no file."""

    def check_call(message, function, *arguments, **keywords):
        before = snapshot_directory(tmp_path)
        with monkeypatch.context() as patch:
            patch.delattr("streampca.execution.passes.PartitionRunner.__call__")
            with pytest.raises(sp.StreamPCAError, match=message):
                function(*arguments, **keywords)
        assert snapshot_directory(tmp_path) == before

    return check_call


def create_file(path):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    CREATORS[os.path.splitext(path)[1]](path)
    return path


def open_anomaly(path):
    variable = xr.open_dataset(path, chunks={}).sst
    return variable - variable.mean("time")


LAZY_INPUTS = {
    "x.parquet": dd.read_parquet,
    "x.csv": dd.read_csv,
    "x.zarr": lambda path: da.from_zarr(path) + 1,
    "x.nc": open_anomaly,
    "h5py.nc": lambda path: da.from_array(h5py.File(path)["sst"]),
    "x.npy": lambda path: np.asarray(np.load(path, "r")),
    "dask.npy": lambda path: da.from_array(np.load(path, "r"), chunks=5) + 1,
    "stream.npy": lambda path: (np.load(name) for name in [path]),
}


@pytest.mark.parametrize("path", LAZY_INPUTS)
def test_file_behind_lazy_input_is_not_replaced(path, assert_refused):
    source = LAZY_INPUTS[path](create_file(path))
    assert_refused("also an input", MODEL.transform, source, path, overwrite=True)


@pytest.mark.parametrize("path", ["x.zarr", "x.npy", "x.csv", "x.parquet", "x.nc"])
def test_fitted_data_is_not_replaced_by_any_writer(path, assert_refused):
    model, test_rows = sp.pca(create_file(path), 2), write_zarr("test.zarr", X)
    assert_refused("also an input", model.transform, test_rows, path, overwrite=True)
    assert_refused("also an input", model.monitor, test_rows, path)
    assert_refused("also an input", model.transform, test_rows, "s.npy", checkpoint=path)
    assert_refused("also an input", sp.save, model, path, overwrite=True)
    assert_refused("also an input", sp.write_report, model, path, overwrite=True)
    if path != "x.zarr":
        assert_refused("also an input", sp.export, model, "mean", path, overwrite=True)


@pytest.mark.parametrize("path", LAZY_INPUTS)
def test_saved_model_protects_file_behind_fitted_lazy_object(path, assert_refused):
    sp.save(sp.pca(LAZY_INPUTS[path](create_file(path)), 2), "m.npz")
    model = sp.load("m.npz")
    assert_refused("also an input", model.transform, X, path, overwrite=True)
    assert_refused("also an input", model.monitor, X, path, overwrite=True)
    assert_refused("also an input", sp.save, model, path, overwrite=True)
    assert_refused("also an input", sp.write_report, model, path, overwrite=True)


@pytest.mark.parametrize("solver", ["scatter", "gram", "krylov"])
def test_output_in_next_listing_of_fitted_directory_is_refused(solver, assert_refused):
    create_file("d/x.csv")
    sp.save(sp.pca("d", 1, solver=solver), "d/m.npz")
    assert_refused("next listing", sp.export, "d/m.npz", "mean", "d/mean.csv")
    assert_refused("next listing", sp.load("d/m.npz").transform, X, "d/scores.csv")


def test_state_and_checkpoint_may_be_in_the_input_directory(assert_refused):
    create_file("d/x.npy")
    for _ in range(2):
        model = sp.update("d/m.npz", "d", 2, checkpoint="d/run.npz")
    assert model.count == len(X)
    assert_refused("next listing", model.transform, X, "d/scores.npy")
    assert_refused("next listing", sp.accumulate, "d", checkpoint="d/run.npy")


def test_every_spelling_of_an_input_is_refused(tmp_path, assert_refused):
    model = sp.pca(path := create_file("d/x.csv"), 2)
    os.symlink("d", "linked")
    os.symlink(path, "symbolic.csv")
    os.link(path, "hard.csv")
    urls = [f"{prefix}://{tmp_path}/{path}" for prefix in ("file", "local", "simplecache::file")]
    for out in "d/../d//x.csv", "linked/x.csv", "symbolic.csv", "hard.csv", *urls:
        assert_refused("also an input", model.transform, X, out)


def test_remote_input_is_refused_and_remote_output_is_rewritten(tmp_path):
    root = f"memory://{tmp_path.name}"
    FRAME.to_parquet(path := f"{root}/d/x.parquet")
    for source in path, dd.read_parquet(path):
        with pytest.raises(sp.StreamPCAError, match="also an input"):
            MODEL.transform(source, f"{root}/d/../d/x.parquet", overwrite=True)
    with pytest.raises(sp.StreamPCAError, match="next listing"):
        MODEL.transform(f"{root}/d", f"{root}/d/s.parquet")
    for _ in range(2):
        MODEL.transform(f"{root}/d", f"{root}/scores")
    paths = fsspec.filesystem("memory").find(root)
    assert [*map(os.path.basename, paths)] == ["x.parquet", "_streampca.json", "x.parquet"]


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("d", "d/scores.npy"),
        ("d", "d/sub/scores.zarr"),
        ("d", "d/scores"),
        ("d/*.csv", "d/scores.csv"),
        ("d/**/*.csv", "d/sub/scores.csv"),
        (["d"], "linked/scores.parquet"),
    ],
)
def test_output_in_next_listing_is_refused(source, out, assert_refused):
    create_file("d/x.csv")
    os.mkdir("d/sub")
    os.symlink("d", "linked")
    assert_refused("next listing", MODEL.transform, source, out, overwrite=True)


def test_output_outside_next_listing_is_allowed():
    create_file("d/x.npy")
    model = sp.pca("d", 3)
    sp.save(model, "d/model.npz")
    model.transform("d", "d/_scores.npy")
    assert sp.accumulate("d").count == len(X)
    MODEL.transform("d/*.npy", "d/scores.zarr")
    assert sp.accumulate("d/*.npy").count == len(X)


def test_output_in_directory_of_dask_frame_is_refused(assert_refused):
    create_file("d/x.parquet")
    assert_refused("next listing", MODEL.transform, dd.read_parquet("d"), "d/s.parquet")


WRITERS = {
    "s.zarr": lambda path, **options: MODEL.transform(X, path, **options),
    "s.parquet": lambda path, **options: MODEL.transform(X, path, **options),
    "s.nc": lambda path, **options: MODEL.transform(X, path, **options),
    "m.zarr": lambda path, **options: MODEL.monitor(X, path, **options),
    "state.npz": lambda path, **options: sp.save(MODEL, path, **options),
    "e.npz": lambda path, **options: sp.export(MODEL, "projection", path, **options),
    "e.parquet": lambda path, **options: sp.export(MODEL, "mean", path, **options),
    "e.nc": lambda path, **options: sp.export(MODEL, "mean", path, **options),
}


@pytest.mark.parametrize("path", WRITERS)
def test_only_a_marked_output_is_replaced_without_overwrite(path, assert_refused):
    write = WRITERS[path]
    assert_refused("no streampca marker. Pass overwrite=True", write, create_file(path))
    write(path, overwrite=True)
    write(path)
    assert os.listdir() == [path]


@pytest.mark.parametrize("paths", [("state.npz", "e.npz"), ("s.parquet", "e.parquet")])
def test_output_of_another_kind_is_not_replaced(paths, assert_refused):
    for path, other_path in paths, paths[::-1]:
        WRITERS[path](path)
        assert_refused("it has the marker", WRITERS[other_path], path)


def test_marker_is_not_copied_to_derived_files(assert_refused):
    for path in "s.parquet", "s.nc":
        MODEL.transform(X, path)
    pq.write_table(pq.read_table("s.parquet"), "derived.parquet")
    xr.load_dataset("s.nc").to_netcdf("derived.nc", engine="h5netcdf")
    for path in "derived.parquet", "derived.nc":
        assert_refused("no streampca marker", MODEL.transform, X, path)


def test_report_does_not_replace_a_data_file(assert_refused):
    assert_refused("no streampca marker", sp.write_report, MODEL, create_file("x.parquet"))


def test_empty_file_or_directory_is_replaced(tmp_path):
    (tmp_path / "m.npz").touch()
    (tmp_path / "s.zarr").mkdir()
    sp.save(MODEL, "m.npz")
    sp.load("m.npz").transform(X, "s.zarr")
    assert zarr.open_array("s.zarr", mode="r").shape == X.shape


def test_overwrite_replaces_a_table_directory_but_not_other_files(tmp_path, assert_refused):
    create_file("d/x.parquet")
    create_file("out/old.parquet")
    assert_refused("holds old.parquet", MODEL.transform, "d", "out")
    MODEL.transform("d", "out", overwrite=True)
    (tmp_path / "out" / "notes.txt").touch()
    assert_refused("holds notes.txt", MODEL.transform, "d", "out", overwrite=True)


@pytest.mark.parametrize("name", ["mine.parquet", "notes.txt"])
def test_file_added_to_output_directory_is_named(tmp_path, assert_refused, name):
    create_file("d/x.parquet")
    MODEL.transform("d", "out")
    (tmp_path / "out" / name).write_text("user data")
    assert_refused(f"also holds {name}, which .* Move the added", MODEL.transform, "d", "out")


@pytest.mark.parametrize(
    "arguments",
    [
        "fit x.npy -o out.npz",
        "merge m.npz -o out.npz",
        "transform m.npz x.npy -o out.zarr",
        "export m.npz -o out.parquet",
    ],
)
def test_command_needs_overwrite_flag_once(arguments):
    sp.save(sp.pca(create_file("x.npy")), "m.npz")
    create_file(arguments.split()[-1])
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code != 0
    assert "Pass --overwrite to" in result.output
    for flag in " --overwrite", "":
        assert CliRunner().invoke(main, arguments + flag).exit_code == 0
