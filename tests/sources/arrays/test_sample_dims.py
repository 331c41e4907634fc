"""The sample_dims option, for every source of N-d arrays."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_allclose

import streampca as sp
from streampca.sources.arrays import metadata
from tests.helpers import (
    assert_moments_match,
    create_rows,
    measure_peak_bytes,
)
from tests.sources.array_formats import (
    CUBE,
    FILE_WRITERS,
    OBJECT_FACTORIES,
    to_data_array,
    to_table,
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(metadata, "_TARGET_BATCH_BYTES", 2**11)


@pytest.mark.parametrize("kind", FILE_WRITERS | OBJECT_FACTORIES)
def test_any_axes_can_be_the_samples(kind, tmp_path):
    source = (FILE_WRITERS | OBJECT_FACTORIES)[kind](tmp_path, CUBE)
    for dims in (0,), (-1,), (0, 1), (2, 1):
        table = to_table(CUBE, dims)
        model = sp.pca(source, 2, sample_dims=dims, workers=2)
        assert_moments_match(model, table)
        scores = np.asarray(model.transform(source)).reshape(-1, 2)
        assert_allclose(scores, (table - model.mean) @ model.components.T, atol=1e-10)
    selected = sp.accumulate(source, sample_dims=(1, 2), rows=slice(3, 28, 2), columns=[9, 3, 20])
    assert_moments_match(selected, to_table(CUBE, (1, 2))[3:28:2, [9, 3, 20]])
    assert_moments_match(sp.accumulate(source, columns=[13, 7]), to_table(CUBE, (0,))[:, [13, 7]])


def test_distributed_client(tmp_path):
    from distributed import Client

    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, **options) as client:
        for kind in "hdf5 chunks", "netcdf3 records", "zarr", "h5py", "xarray lazy", "xarray dask":
            (directory := tmp_path / kind).mkdir()
            source = (FILE_WRITERS | OBJECT_FACTORIES)[kind](directory, CUBE)
            model = sp.pca(source, 2, sample_dims=(0, 1), client=client)
            assert_moments_match(model, to_table(CUBE, (0, 1)))
        model.transform(source, tmp_path / "scores.nc", client=client)
    scores = xr.load_dataarray(tmp_path / "scores.nc", engine="h5netcdf")
    assert_allclose(scores, model.transform(CUBE).reshape(40, 6, 2), atol=1e-10)


def test_sample_dims_is_never_ignored(tmp_path):
    table = create_rows(20, 4)
    assert_moments_match(sp.accumulate(scipy.sparse.csr_array(table.T), sample_dims=1), table)
    assert_moments_match(
        sp.accumulate(iter([CUBE[:9], CUBE[9:]]), sample_dims=(0, 1)), CUBE.reshape(-1, 5)
    )
    batches = iter([to_data_array()[:9], to_data_array()[9:].transpose()])
    assert_moments_match(sp.accumulate(batches, sample_dims="time"), CUBE)
    for source, dims, message in [
        (pd.DataFrame(table), 1, "can only be its rows"),
        (iter([pd.DataFrame(table)]), 1, "can only be its rows"),
        (table, "time", "have no names"),
        (table, 2, "has only 2"),
        (table, (0, -2), "more than once"),
        (to_data_array(), "lat", "are time, y, x"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            sp.accumulate(source, sample_dims=dims)


def test_pixel_model_transforms_cubes_and_tables():
    model = sp.pca(CUBE, 2, sample_dims=(1, 2))
    pixels = to_table(CUBE, (1, 2))
    assert_allclose(model.transform(pixels), model.transform(CUBE), atol=1e-10)
    assert_allclose(model.transform(pixels[3]), model.transform(CUBE)[3], atol=1e-10)
    square = create_rows(5, 5)
    transposed = sp.pca(square, 2, sample_dims=1)
    assert_allclose(
        transposed.transform(square), sp.pca(square.T, 2).transform(square.T), atol=1e-10
    )


@pytest.mark.parametrize("kind", ["hdf5", "netcdf3 records", "npy", "xarray lazy"])
def test_memory_is_bounded(tmp_path, kind):
    cube = np.random.default_rng(0).standard_normal((16, 500, 500))
    source = (FILE_WRITERS | OBJECT_FACTORIES)[kind](tmp_path, cube)
    sp.accumulate(CUBE, workers=2)
    assert (
        measure_peak_bytes(lambda: sp.accumulate(source, sample_dims=(1, 2), memory="16MB")) < 16e6
    )
