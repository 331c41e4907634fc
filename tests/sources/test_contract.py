"""The contract of the `Source` protocol, which every implementation must satisfy."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anndata
import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
import zarr

import streampca as sp
from streampca.batches.sparse import to_dense
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.row_set import RowSet
from streampca.sources.base import Source
from streampca.sources.capabilities import (
    Sliceable,
    compute_row_counts,
    prepare_columns,
    replace_info,
)
from streampca.sources.discovery import SourceOpener
from tests.helpers import assert_moments_match, write_zarr
from tests.sources.tables.samples import FRAME_FACTORIES, WRITERS
from tests.sources.toy_source import SineSource

ROW_COUNT, COLUMN_COUNT = 240, 6
X = np.sin(np.outer(np.arange(ROW_COUNT), np.arange(1, COLUMN_COUNT + 1)))
TABLE = pa.table(list(X.T.copy()), list("abcdef"))
CUBE = X.reshape(ROW_COUNT, 2, 3)
# The same rows, with the samples along axes 0 and 2.
SPLIT_SAMPLES = X.reshape(20, 12, COLUMN_COUNT).transpose(0, 2, 1)


def write_npy(x, directory):
    np.save(path := directory / "x.npy", x)
    return path


def write_chunked_zarr(x, directory):
    return write_zarr(directory / "x.zarr", x, tuple(-(-size // 3) for size in x.shape))


def write_hdf5(x, directory, **options):
    with h5py.File(path := directory / "x.h5", "w") as file:
        file.create_dataset("x", data=x, **options)
    return path


def write_netcdf(x, directory, engine):
    xr.DataArray(x, name="x").to_netcdf(path := directory / "x.nc", engine=engine)
    return path


def open_lazy_xarray(x, directory):
    xr.DataArray(x, name="x").to_zarr(path := directory / "x.zarr", consolidated=False)
    return xr.open_zarr(path, chunks=None, consolidated=False)


def write_h5ad(matrix, directory):
    anndata.AnnData(matrix).write_h5ad(path := directory / "x.h5ad")
    return path


def write_table(name, directory):
    WRITERS[name](TABLE, path := directory / name)
    return path


def create_uncounted_array(directory):
    array = da.from_array(X, (50, 4))
    return array[array[:, 0] < 2]


# Each function takes an N-d array and a directory, and returns the data to open.
ARRAY_FACTORIES = {
    "numpy": lambda x, _: x,
    "torch": lambda x, _: pytest.importorskip("torch").tensor(x),
    "memory map": lambda x, directory: np.load(write_npy(x, directory), "r"),
    "npy": write_npy,
    "zarr": write_chunked_zarr,
    "zarr handle": lambda x, directory: zarr.open_array(write_chunked_zarr(x, directory), mode="r"),
    "hdf5": write_hdf5,
    "compressed hdf5": partial(write_hdf5, compression="gzip", chunks=True),
    "netcdf3": partial(write_netcdf, engine="scipy"),
    "netcdf4": partial(write_netcdf, engine="h5netcdf"),
    "xarray": lambda x, _: xr.DataArray(x),
    "lazy xarray": open_lazy_xarray,
    "xarray on dask": lambda x, _: xr.DataArray(x).chunk(50),
    "dask": lambda x, _: da.from_array(x, tuple(-(-size // 3) for size in x.shape)),
}
ARRAY_LAYOUTS = {
    "rows": (X, None),
    "grid": (CUBE, None),
    "transposed": (X.T, (1,)),
    "two sample dims": (SPLIT_SAMPLES, (0, 2)),
}
# Each function takes a directory, and returns data whose samples are its rows.
TABLE_FACTORIES = {
    "toy": lambda _: SineSource.from_shape(ROW_COUNT, COLUMN_COUNT),
    "csr": lambda _: scipy.sparse.csr_array(X),
    "csc": lambda _: scipy.sparse.csc_array(X),
    "sparse dask": lambda _: da.from_array(X, (50, 4)).map_blocks(scipy.sparse.csr_array),
    "uncounted dask": create_uncounted_array,
    "dask frame": lambda _: dd.from_pandas(TABLE.to_pandas(), npartitions=3),
    "unnamed dask frame": lambda _: dd.from_pandas(pd.DataFrame(X), npartitions=3),
    "anndata": lambda _: anndata.AnnData(X),
    "sparse anndata": lambda _: anndata.AnnData(scipy.sparse.csr_array(X)),
    "h5ad": partial(write_h5ad, X),
    "sparse h5ad": partial(write_h5ad, scipy.sparse.csr_array(X)),
    **{name: partial(write_table, name) for name in WRITERS},
    **{name: lambda _, create=create: create(TABLE) for name, create in FRAME_FACTORIES.items()},
}
CASES = {
    **{name: (factory, None) for name, factory in TABLE_FACTORIES.items()},
    **{
        f"{name}, {layout}": (partial(factory, x), sample_dims)
        for name, factory in ARRAY_FACTORIES.items()
        for layout, (x, sample_dims) in ARRAY_LAYOUTS.items()
    },
    "transposed csr": (lambda _: scipy.sparse.csr_array(X.T), (1,)),
}

ALL_ROWS = RowSet.from_bounds(0, ROW_COUNT)
ROW_SETS = [
    ALL_ROWS,
    RowSet(),
    RowSet.from_bounds(37, 205),
    RowSet.from_bounds(ROW_COUNT - 1, ROW_COUNT),
    RowSet.from_range(range(5, ROW_COUNT, 7)),
    RowSet.from_mask(np.random.default_rng(0).random(ROW_COUNT) < 0.1),
    RowSet.from_bounds(3, 9) | RowSet.from_bounds(220, 230),
]
COLUMN_ORDERS = [None, np.array([4]), np.array([5, 0, 3, 1]), np.arange(COLUMN_COUNT)[::-1]]


@pytest.fixture(scope="module", params=CASES)
def source(request, tmp_path_factory):
    factory, sample_dims = CASES[request.param]
    (opened,) = SourceOpener(sample_dims=sample_dims).open(factory(tmp_path_factory.mktemp("data")))
    return compute_row_counts(opened)


def check_batches(source, rows, columns):
    """Assert that the batches are ordered, disjoint and correct, and that they cover ``rows``."""
    expected = X if columns is None else X[:, columns]
    is_covered, previous_stop = np.zeros(ROW_COUNT, bool), 0
    for start, stop, values in source.read_batches(rows, columns):
        assert previous_stop <= start < stop <= ROW_COUNT
        np.testing.assert_array_equal(to_dense(values), expected[start:stop])
        is_covered[start:stop], previous_stop = True, stop
    assert is_covered[rows.to_indices()].all()


def test_info_describes_data(source):
    assert isinstance(source, Source)
    info = source.info
    assert info.label
    assert (info.row_count, info.schema.column_count) == X.shape
    assert info.schema.dtype.newbyteorder("=") == X.dtype
    assert info.schema.names is None or len(info.schema.names) == COLUMN_COUNT


def test_source_is_immutable(source):
    info = source.info
    for owner, name in (source, "info"), (info, "row_count"), (info.schema, "column_count"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(owner, name, None)
    check_batches(prepare_columns(source, COLUMN_ORDERS[1]), ALL_ROWS, COLUMN_ORDERS[1])
    check_batches(source, ALL_ROWS, None)
    assert source.info is info


def test_batches_cover_any_rows_and_columns(source):
    for columns in COLUMN_ORDERS:
        prepared = prepare_columns(source, columns)
        for rows in ROW_SETS:
            check_batches(prepared, rows, columns)


def test_batch_size_is_bounded(source):
    # The planner shortens the batches of a source that is not chunked.
    shortened = [] if source.info.is_chunked else [replace_info(source, chunks=ChunkBoundaries(7))]
    for reader in source, *shortened:
        for start, stop, _ in reader.read_batches(ALL_ROWS, None):
            assert stop - start <= reader.info.chunks.max_size
        check_batches(reader, ALL_ROWS, None)


def test_concurrent_reads_are_correct(source):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(check_batches, source), ROW_SETS, COLUMN_ORDERS * 2))


def test_replace_info_leaves_original_unchanged(source):
    info = source.info
    renamed = replace_info(source, label="renamed")
    assert (type(renamed), renamed.info.label) == (type(source), "renamed")
    assert source.info is info
    assert info.label != "renamed"
    check_batches(renamed, ALL_ROWS, None)


def test_source_can_be_sent_to_worker(source):
    rows = RowSet.from_bounds(37, 205)
    if source.info.is_portable:
        check_batches(
            pickle.loads(pickle.dumps(replace_info(source, sample_axes=None))), rows, None
        )
    if isinstance(source, Sliceable):
        check_batches(source.slice_rows(rows), rows, None)


def test_custom_source_in_public_functions():
    source = SineSource.from_shape(ROW_COUNT, COLUMN_COUNT)
    model = sp.pca(source, 2, workers=2)
    assert_moments_match(model, X)
    np.testing.assert_allclose(model.transform(source), model.transform(X), atol=1e-12)
    assert_moments_match(sp.StreamingPCA(2).fit(source).moments_, X)
    assert_moments_match(sp.accumulate([source, X, source]), np.vstack([X] * 3))
    assert_moments_match(sp.accumulate(iter([source, source])), np.vstack([X] * 2))
    selected = sp.accumulate(source, rows=slice(5, None, 7), columns=[4, 1])
    assert_moments_match(selected, X[5::7, [4, 1]])
    with pytest.raises(sp.StreamPCAError, match="sample_dims.*the sine table"):
        sp.accumulate(source, sample_dims=1)
