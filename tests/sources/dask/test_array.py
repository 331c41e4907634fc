"""Dask arrays."""

import dask
import dask.array as da
import numpy as np
import pytest

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(300, 6, 1e9)


def test_only_required_blocks_are_computed_once():
    computed = []

    def record_block(block, block_id=None):
        computed.append(block_id)
        return block

    array = da.from_array(X, (30, 3)).map_blocks(record_block, meta=X[:0])
    sp.accumulate(array - array.mean(axis=0), workers=2)
    assert sorted(computed) == [(i, j) for i in range(10) for j in range(2)]
    computed.clear()
    sp.accumulate(array, rows=slice(40, 70), columns=[4])
    assert sorted(computed) == [(1, 1), (2, 1)]


def test_configured_scheduler_is_used():
    calls = []

    def scheduler(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys)

    with dask.config.set(scheduler=scheduler):
        assert_moments_match(sp.accumulate(da.from_array(X, 50)), X)
    assert len(calls) == 1


def test_block_shape_differs_from_declared_chunks():
    with pytest.raises(sp.StreamPCAError, match="declares a block of 50 rows"):
        sp.accumulate(da.from_array(X, (50, 6)).map_blocks(lambda block: block[1:], meta=X[:0]))


def test_graph_may_read_complex_zarr_array(tmp_path):
    stored = da.from_zarr(write_zarr(tmp_path / "x.zarr", X.astype(complex)))
    assert_moments_match(sp.accumulate(stored.real), X)


def test_output_may_not_replace_zarr_array_in_graph(tmp_path):
    array = da.from_zarr(path := write_zarr(tmp_path / "x.zarr", X))
    with pytest.raises(sp.StreamPCAError, match="x.zarr"):
        sp.pca(X, 2).transform(array + 1, path)
    np.testing.assert_array_equal(array, X)
