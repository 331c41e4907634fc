"""HDF5 and NetCDF files."""

import json
import os
import pickle
import subprocess
import sys

import h5netcdf
import h5py
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.cli.commands import main
from streampca.sources.arrays import metadata
from streampca.sources.arrays.axes import Axes
from streampca.sources.discovery import SourceOpener
from tests.helpers import (
    assert_moments_match,
    create_rows,
    run_python,
    snapshot_directory,
)
from tests.sources.array_formats import (
    CUBE,
    FILE_WRITERS,
    write_hdf5,
    write_netcdf,
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(metadata, "_TARGET_BATCH_BYTES", 2**11)


@pytest.mark.parametrize("kind", list(FILE_WRITERS)[:7])
def test_every_entry_point(kind, tmp_path):
    path, table = FILE_WRITERS[kind](tmp_path, CUBE), CUBE.reshape(40, -1)
    assert_moments_match(sp.merge([sp.accumulate(path, part=(i, 3)) for i in range(3)]), table)
    assert_moments_match(sp.StreamingPCA(2).fit(path).moments_, table)
    for _ in range(2):
        assert_moments_match(sp.accumulate(path, checkpoint=tmp_path / "run.npz"), table)
        assert_moments_match(sp.update(tmp_path / "model.npz", path, 2), table)
    arguments = ["fit", str(path), "--sample-dims", "1,2", "--json"]
    assert json.loads(CliRunner().invoke(main, arguments).stdout)["count"] == 30


def test_dataset_selection(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", create_rows(), "a/x")
    write_hdf5(write_hdf5(path, np.arange(500), "labels"), np.array([[b"a"]]), "notes")
    assert_moments_match(sp.accumulate(path), create_rows())
    write_hdf5(path, create_rows(seed=1), "y")
    with pytest.raises(
        sp.StreamPCAError, match="several arrays: a/x, y. Select one with variable="
    ):
        sp.accumulate(path)
    with pytest.raises(sp.StreamPCAError, match="no array named 'z'. Its arrays are a/x, labels"):
        sp.accumulate(path, variable="z")
    with pytest.raises(sp.StreamPCAError, match="holds text"):
        sp.accumulate(path, variable="notes")
    model = sp.pca(path, variable="/y")
    assert_array_equal(model.transform(path), model.transform(create_rows(seed=1)))


def test_open_h5py_objects(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=create_rows())
        assert_moments_match(sp.update(tmp_path / "model.npz", dataset), create_rows())
        with pytest.raises(sp.StreamPCAError, match="Close it and pass its path"):
            pickle.dumps(SourceOpener().open(dataset))
    assert_moments_match(sp.update(tmp_path / "model.npz", tmp_path / "x.h5"), create_rows())
    with pytest.raises(sp.StreamPCAError, match="has been closed"):
        sp.accumulate(dataset)
    with h5py.File("none", "w", driver="core", backing_store=False) as file:
        assert_moments_match(
            sp.accumulate(file.create_dataset("x", data=create_rows())), create_rows()
        )


def test_unwritten_chunks_are_detected(tmp_path):
    x, path = create_rows(100), tmp_path / "x.h5"
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("x", x.shape, x.dtype, chunks=(10, 3))
        dataset[:30], dataset[40:], dataset[30:40, :3] = x[:30], x[40:], x[30:40, :3]
        file.create_dataset("half", x.shape, x.dtype, chunks=(10, 3))[:, :3] = x[:, :3]
        file.create_dataset("empty", x.shape, x.dtype)
        layout = h5py.VirtualLayout(x.shape, x.dtype)
        layout[:] = h5py.VirtualSource("deleted.h5", "x", x.shape)
        file.create_virtual_dataset("virtual", layout)
    for name, message in [
        ("x", r"chunk \[30:40, 3:6\] of .*x.h5/x is not stored"),
        ("half", "not stored"),
        ("empty", "not stored"),
        ("virtual", "deleted.h5 is missing"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            sp.accumulate(path, variable=name)
    assert_moments_match(sp.accumulate(path, variable="x", columns=[0, 2]), x[:, [0, 2]])
    skipped = sp.accumulate(path, variable="x", absent="skip")
    assert_moments_match(skipped, np.delete(x, slice(30, 40), 0))
    x[30:40, 3:] = 0
    assert_moments_match(sp.accumulate(path, variable="x", absent="fill"), x)


def test_netcdf_default_fill_is_missing(tmp_path):
    x = create_rows(20, 3, dtype="f4")
    x[7, 1] = 9.969209968386869e36
    for engine in "scipy", "h5netcdf":
        data = xr.DataArray(x, name="v")
        data.to_netcdf(tmp_path / "x.nc", engine=engine, encoding={"v": {"_FillValue": None}})
        with pytest.raises(sp.StreamPCAError, match="NaN at row 7, column 1"):
            sp.accumulate(tmp_path / "x.nc")


@pytest.mark.parametrize("chunks", [(16, 6), (16, 2)])
def test_update_of_growing_file(tmp_path, disable_settle_delay, chunks):
    x, state = create_rows(100), tmp_path / "model.npz"
    path = write_hdf5(tmp_path / "x.h5", x[:40], chunks=chunks, maxshape=(None, 6))
    assert_moments_match(sp.update(state, path), x[:40])
    with h5py.File(path, "a") as file:
        file["v"].resize(100, 0)
        file["v"][40:70] = x[40:70]
    assert_moments_match(sp.update(state, path), x[:70])
    with h5py.File(path, "a") as file:
        file["v"][70:] = x[70:]
    assert_moments_match(sp.update(state, path), x)
    with h5py.File(path, "a") as file:
        file["v"][0] = 1
    with pytest.raises(sp.StreamPCAError, match="has been rewritten"):
        sp.update(state, path)


@pytest.mark.parametrize("kind", ["netcdf3 records", "netcdf3", "netcdf4"])
def test_update_defers_incomplete_file(tmp_path, kind):
    (directory := tmp_path / "data").mkdir()
    FILE_WRITERS[kind](directory, CUBE[:20]).rename(directory / "1.nc")
    content = FILE_WRITERS[kind](tmp_path, CUBE[20:]).read_bytes()
    for size in 0, 3, 30, len(content) // 2, len(content) - 8:
        (directory / "2.nc").write_bytes(content[:size])
        with pytest.raises(sp.StreamPCAError, match="2.nc is .*still being written"):
            sp.accumulate(directory)
        assert_moments_match(sp.update(tmp_path / "model.npz", directory), CUBE[:20])
    (directory / "2.nc").write_bytes(content)
    assert_moments_match(sp.update(tmp_path / "model.npz", directory), CUBE)


@pytest.mark.parametrize("use_swmr", [False, True])
def test_file_open_for_writing_in_another_process(tmp_path, use_swmr):
    code = (
        "import sys, h5py, numpy as np\n"
        "file = h5py.File(sys.argv[1], 'w', libver='latest')\n"
        "file.create_dataset('x', data=np.eye(3) + 1, maxshape=(None, 3))\n"
        "if sys.argv[2] == 'True': file.swmr_mode = True\n"
        "file.flush(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with run_python(code, tmp_path / "x.h5", use_swmr, **pipes) as writer:
        writer.stdout.readline()
        try:
            assert sp.update(tmp_path / "model.npz", tmp_path / "x.h5").count == 3 * use_swmr
        finally:
            writer.communicate("\n")


def test_run_resumes_from_checkpoint(tmp_path, monkeypatch):
    x = create_rows(2000)
    path, read_rows = write_hdf5(tmp_path / "x.h5", x, chunks=(50, 6)), Axes.read_rows
    model, starts = sp.pca(x, 2), []

    def read_or_fail(self, read_box, start, *args):
        starts.append(start)
        if start >= 1000 and should_fail:
            raise sp.StreamPCAError("the disk failed")
        return read_rows(self, read_box, start, *args)

    monkeypatch.setattr(Axes, "read_rows", read_or_fail)
    options = {"checkpoint_every": 0, "workers": 1}
    for number, run in enumerate(
        [sp.accumulate, lambda path, **kwargs: model.transform(path, tmp_path / "s.nc", **kwargs)]
    ):
        should_fail, options["checkpoint"] = True, tmp_path / f"{number}.npz"
        with pytest.raises(sp.StreamPCAError, match="the disk failed"):
            run(path, **options)
        assert not (tmp_path / "s.nc").exists()
        should_fail, starts[:] = False, []
        if (moments := run(path, **options)) is not None:
            assert_moments_match(moments, x)
        assert len(starts) < 30
    scores = xr.load_dataarray(tmp_path / "s.nc", engine="h5netcdf")
    assert_allclose(scores, model.transform(x), atol=1e-10)
    assert not [*tmp_path.glob(".*")]


def test_errors_name_invalid_files(tmp_path, monkeypatch):
    model = sp.pca(CUBE, 2)
    path = write_hdf5(tmp_path / "x.h5", CUBE, chunks=(8, 6, 5), fletcher32=True)
    with h5py.File(path) as file:
        offset = file["v"].id.get_chunk_info(2).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"junk")
    (tmp_path / "notes.nc").write_text("These are not numbers.")
    (tmp_path / "five.nc").write_bytes(b"CDF\x05" + bytes(60))
    with h5netcdf.File(tmp_path / "bare.nc", "w") as file:
        file.dimensions["time"] = 3
    before = snapshot_directory(tmp_path)
    for name, message in [
        ("x.h5", "Cannot read .*x.h5"),
        ("notes.nc", "not an HDF5 or NetCDF file"),
        ("five.nc", "nccopy"),
        ("bare.nc", "has no data array"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            model.transform(tmp_path / name, tmp_path / "scores.nc")
    assert snapshot_directory(tmp_path) == before
    monkeypatch.delitem(sys.modules, "streampca.sources.groups.hdf5")
    for name in "h5py", "xarray":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(sp.StreamPCAError, match=r"streampca\[hdf5\]"):
        sp.accumulate(path)
    with pytest.raises(sp.StreamPCAError, match=r"streampca\[netcdf\]"):
        model.to_xarray()


def test_directories(tmp_path):
    write_hdf5(tmp_path / "1.h5", CUBE[:20])
    write_hdf5(tmp_path / "2.h5", CUBE[20:])
    (tmp_path / "_temporary").mkdir()
    write_hdf5(tmp_path / "_temporary" / "3.h5", CUBE)
    for source in tmp_path, tmp_path / "**" / "*.h5":
        assert_moments_match(sp.accumulate(source), CUBE)
    np.save(tmp_path / "scores.npy", CUBE)
    with pytest.raises(sp.StreamPCAError, match=r"more than one kind.* glob, such as '.*/\*\.h5'"):
        sp.accumulate(tmp_path)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_no_file_stays_open_or_mapped(tmp_path):
    for day in range(20):
        write_netcdf(tmp_path / f"{day}.nc", CUBE[day : day + 1], ["scipy", "h5netcdf"][day % 2])
    sources = SourceOpener().open(tmp_path)
    assert_moments_match(sp.accumulate(tmp_path), CUBE[:20])
    open_paths = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read() + "".join(open_paths)
    assert len(sources) == 20
