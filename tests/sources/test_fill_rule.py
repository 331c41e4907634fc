"""Rows that were never stored are never data, and stored zeros need no option."""

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster

import streampca as sp
from streampca.execution.provenance import unwritten
from streampca.sources.discovery import SourceOpener
from streampca.stats.display import describe_moments
from tests.helpers import assert_moments_match, create_rows, open_counting_array, write_zarr

pytestmark = pytest.mark.usefixtures("disable_settle_delay")
X = create_rows(190, 8, offset=100)
MODEL = sp.pca(X, 2)
COUNTS = np.random.default_rng(0).poisson(0.6, (300, 8)).astype("i4")
COUNTS[~COUNTS.any(axis=1), 0] = 1


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_store(x, chunks, **options):
    """An array ``v`` in a group, so that xarray can open it too."""
    names = ["row", "a", "b"][: x.ndim]
    group = zarr.open_group("g.zarr", mode="w")
    return group.create_array("v", data=x, chunks=chunks, dimension_names=names, **options)


def open_variable(**options):
    return xr.open_zarr("g.zarr", consolidated=False, **options).v


ZARR_READERS = {
    "path": lambda: "g.zarr/v",
    "handle": lambda: zarr.open_array("g.zarr/v"),
    "dask": lambda: da.from_zarr("g.zarr/v"),
    "derived": lambda: da.from_zarr("g.zarr/v").astype("g").astype("f8").rechunk({0: 37}),
    "inlined": lambda: da.from_zarr("g.zarr/v", inline_array=True) + 0,
    "xarray": lambda: open_variable() + 0,
    "lazy xarray": lambda: open_variable(chunks=None),
    "transposed xarray": lambda: open_variable(chunks=None).T.T,
}


@pytest.fixture(params=ZARR_READERS)
def open_store(request):
    return ZARR_READERS[request.param]


def assert_rejected(open_source, message):
    for call in (
        lambda: sp.accumulate(open_source()),
        lambda: np.asarray(MODEL.transform(open_source())),
        lambda: MODEL.odd_rows(open_source()),
    ):
        with pytest.raises(sp.StreamPCAError, match=message):
            call()


def create_images():
    rng, images = np.random.default_rng(0), np.zeros((8, 16, 16))
    for image, (top, left) in zip(images, rng.integers(0, 11, (8, 2)), strict=True):
        image[top : top + 5, left : left + 5] = rng.random((5, 5)) + 1
    return images


def test_resized_store_is_rejected(open_store):
    array = write_store(X[:120], (100, 8))
    array.resize((190, 8))
    assert_rejected(open_store, "rows 120:190")
    assert_moments_match(sp.accumulate(open_store(), rows=slice(120)), X[:120])
    for options in {"absent": "fill"}, {"rows": slice(190)}:
        assert_moments_match(sp.accumulate(open_store(), **options), array[...])


@pytest.mark.parametrize(
    ("chunks", "keys"),
    [((50, 8), ["1/0"]), ((50, 8), ["0/0", "2/0"]), ((190, 2), ["0/1"]), ((190, 8), ["0/0"])],
)
def test_lost_chunks_are_rejected(open_store, tmp_path, chunks, keys):
    write_store(X, chunks)
    for key in keys:
        (tmp_path / "g.zarr/v/c" / key).unlink()
    with pytest.raises(sp.StreamPCAError, match=f"c/({'|'.join(keys)}) .* is not stored"):
        sp.accumulate(open_store())


def test_empty_tiles_are_data(open_store, caplog):
    write_store(images := create_images(), (1, 8, 8))
    moments = sp.accumulate(open_store())
    np.testing.assert_allclose(moments.covariance(), sp.accumulate(images).covariance(), atol=1e-14)
    assert "Fill values read as data" in str(describe_moments(moments)) + caplog.text


def test_lazy_object_may_exclude_a_lost_chunk(tmp_path):
    write_store(X, (50, 8))
    (tmp_path / "g.zarr/v/c/2/0").unlink()
    for array in da.from_zarr("g.zarr/v"), open_variable(), open_variable(chunks=None):
        assert_moments_match(sp.accumulate(array[:100]), X[:100])
        with pytest.raises(sp.StreamPCAError, match="c/2/0"):
            sp.accumulate(array[[3, 4, 120]], absent="skip")


@pytest.mark.parametrize(("run_length", "is_data"), [(39, False), (40, True)])
@pytest.mark.parametrize("workers", [1, 3])
def test_evidence_is_a_tenth_of_a_chunk(run_length, is_data, workers):
    x = X.copy()
    x[:50], x.ravel()[1203 : 1203 + run_length] = 0, 0
    write_store(x, (50, 8))
    if is_data:
        assert_moments_match(sp.accumulate("g.zarr", workers=workers), x)
        parts = [sp.accumulate("g.zarr", part=(i, 2), workers=workers) for i in range(2)]
        assert_moments_match(parts[0] + parts[1], x)
    else:
        with pytest.raises(sp.StreamPCAError, match="c/0/0"):
            sp.accumulate("g.zarr", workers=workers)


def test_store_without_suspects_is_read_once(tmp_path):
    array, reads = open_counting_array(write_zarr(tmp_path / "x.zarr", COUNTS, (50, 8)))
    for source in array, da.from_zarr(array) + 0:
        reads.clear()
        assert "Fill values read as data" not in dict(describe_moments(sp.accumulate(source)))
        assert len(reads) == 6


def test_rows_missing_from_one_column_chunk_are_rejected():
    array = write_store(X[:120], (100, 4))
    array.resize((190, 8))
    array[120:, :4] = X[120:, :4]
    assert_rejected(lambda: "g.zarr", "rows 120:190 of some of its columns")
    assert_moments_match(sp.accumulate("g.zarr", columns=[0, 3]), X[:, [0, 3]])


def test_trailing_rows_can_be_skipped():
    write_store(X[:120], (50, 8)).resize((190, 8))
    model = sp.pca("g.zarr", 2, absent="skip")
    assert_moments_match(model, X[:120])
    assert np.isnan(model.transform("g.zarr")[:, 0]).tolist() == [False] * 120 + [True] * 70


def test_trailing_rows_follow_the_sample_axis():
    write_store(X[:120].T.copy(), (8, 100)).resize((8, 190))
    for source in "g.zarr", open_variable(), da.from_zarr("g.zarr/v") + 0:
        with pytest.raises(sp.StreamPCAError, match="rows 120:190"):
            sp.accumulate(source, sample_dims=1)


@pytest.mark.parametrize("options", [{}, {"chunks": (100, 8)}, {"fillvalue": -1}])
def test_partly_written_hdf5_dataset_is_rejected(options):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("v", X.shape, "f8", **options)[:120] = X[:120]
    assert_rejected(lambda: "x.h5", "rows 120:190")
    with h5py.File("x.h5") as file:
        assert_rejected(lambda: file["v"], "rows 120:190")
        assert_rejected(lambda: da.from_array(file["v"], 64), "rows 120:190")
    for chunks in None, {}:
        with xr.open_dataset("x.h5", engine="h5netcdf", phony_dims="sort", chunks=chunks) as data:
            assert_rejected(lambda: data, "rows 120:190")
    assert_moments_match(sp.update("m.npz", "x.h5"), X[:120])


def test_preallocated_npy_file_is_rejected():
    np.lib.format.open_memmap("x.npy", "w+", "f8", (50_000, 8))[:190] = X
    assert_rejected(lambda: "x.npy", "rows 190:50000")


def test_truncated_external_file_is_rejected(tmp_path):
    half_bytes = X.nbytes // 2
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("v", data=X, external=[("a", 16, half_bytes), ("b", 0, 2**40)])
    assert_moments_match(sp.accumulate("x.h5"), X)
    (source,) = SourceOpener().open("x.h5")
    assert source.info.dependencies == tuple(str(tmp_path.resolve() / name) for name in "ab")
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-8])
    assert_rejected(lambda: "x.h5", "external file a, which is truncated")
    (tmp_path / "a").unlink()
    assert_rejected(lambda: "x.h5", "external file a, which is missing")


@pytest.mark.parametrize("chunks", [(64, 8), (64, 2)])
@pytest.mark.parametrize("zero_row", [200, 250, 299])
def test_first_zero_row_of_counts_is_data(chunks, zero_row):
    x = COUNTS.copy()
    x[zero_row] = 0
    array = write_store(x[:200], chunks)
    sp.update("m.npz", "g.zarr")
    array.append(x[200:])
    assert_moments_match(sp.update("m.npz", "g.zarr"), x)
    assert_moments_match(sp.accumulate("g.zarr"), x)


@pytest.mark.parametrize("chunks", [(64, 8), (64, 2), (4, 8), (13, 8)])
@pytest.mark.parametrize("crash_count", [1, 2])
def test_rows_of_crashed_writer_are_rejected(tmp_path, chunks, crash_count):
    array = write_store(X[:59], chunks)
    sp.update("m.npz", "g.zarr")
    before = (tmp_path / "m.npz").read_bytes()
    for part in np.split(X[59:189], crash_count):
        array.resize((array.shape[0] + 10, 8))
        array.append(part)
    for workers in 1, 3:
        with pytest.raises(sp.StreamPCAError, match="only the fill value"):
            sp.update("m.npz", "g.zarr", workers=workers)
    assert (tmp_path / "m.npz").read_bytes() == before
    assert_moments_match(sp.update("m.npz", "g.zarr", absent="skip"), X[:189])


@pytest.mark.parametrize("chunks", [(64, 8), (8, 8), (64, 4)])
def test_recurring_zero_rows_are_data(chunks):
    x = X * (np.arange(190) % 30 < 12)[:, None]
    array = write_store(x[:100], chunks)
    assert_moments_match(sp.update("m.npz", "g.zarr"), x[:100])
    array.append(x[100:])
    assert_moments_match(sp.update("m.npz", "g.zarr"), x)
    assert_moments_match(sp.accumulate("g.zarr"), x)


def test_update_reads_empty_tiles():
    array = write_store((images := create_images())[:6], (1, 8, 8))
    sp.update("m.npz", "g.zarr")
    array.resize(images.shape)
    assert sp.update("m.npz", "g.zarr").count == 6
    array[6:] = images[6:]
    assert_moments_match(sp.update("m.npz", "g.zarr"), images)


def test_update_waits_for_active_writer_before_accepting_zero_rows(monkeypatch):
    array = write_store(COUNTS[:299], (64, 8))
    sp.update("m.npz", "g.zarr")
    array.resize((300, 8))
    monkeypatch.setattr(unwritten.time, "sleep", lambda _: array.__setitem__(299, COUNTS[299]))
    assert_moments_match(sp.update("m.npz", "g.zarr"), COUNTS)


def test_zero_rows_of_another_column_chunk_are_evidence():
    x = X.copy()
    x[:, :2], x[50:90, 2:4] = 0, 0
    write_store(x, (190, 2))
    assert_moments_match(sp.accumulate("g.zarr"), x)


def test_lazy_object_is_checked_on_a_cluster(tmp_path):
    write_store(X, (50, 8))
    path = tmp_path / "g.zarr"
    (path / "v/c/2/0").unlink()
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "n_workers": 2}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        LocalCluster(dashboard_address=None, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        for array in da.from_zarr(path / "v") + 0, xr.open_zarr(path, consolidated=False):
            with pytest.raises(sp.StreamPCAError, match="c/2/0"):
                sp.accumulate(array, client=client)


def test_masked_region_may_leave_tiles_empty_in_every_row():
    images = np.zeros((40, 16, 16))
    images[:, 2:7, 2:7] = np.random.default_rng(0).random((40, 5, 5)) + 1
    array = write_store(images[:30], (10, 8, 8))
    assert_moments_match(sp.accumulate("g.zarr"), images[:30])
    sp.update("m.npz", "g.zarr")
    array.append(images[30:])
    assert_moments_match(sp.update("m.npz", "g.zarr"), images)


def test_constant_column_is_no_evidence_for_lost_rows(tmp_path):
    write_store(X * (np.arange(8) > 1), (50, 8))
    (tmp_path / "g.zarr/v/c/1/0").unlink()
    assert_rejected(lambda: "g.zarr", "c/1/0")


def test_store_behind_data_frame_or_optimized_graph_is_checked():
    array = write_store(X[:120], (100, 8))
    assert_moments_match(sp.accumulate(dd.from_dask_array(da.from_zarr(array))), X[:120])
    array.resize((190, 8))
    for source in dd.from_dask_array(da.from_zarr(array)), *dask.optimize(da.from_zarr(array) + 0):
        with pytest.raises(sp.StreamPCAError, match="rows 120:190"):
            sp.accumulate(source)
