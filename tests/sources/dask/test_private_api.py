"""These tests fail if Dask changes the key names that `private_api` depends on."""

import dask.array as da
import numpy as np
import pytest
import zarr

from streampca.sources.dask.private_api import find_wrapped_arrays, unwrap_array
from tests.helpers import write_zarr


@pytest.fixture
def stored(tmp_path):
    return zarr.open_array(write_zarr(tmp_path / "x.zarr", np.eye(4), (2, 4)), mode="r")


@pytest.mark.parametrize("wrap", [da.from_zarr, da.from_array])
def test_wrapped_array_is_found(wrap, stored):
    array = wrap(stored)
    assert unwrap_array(array) is stored
    for derived in array + 1, array[1:], array.T:
        assert unwrap_array(derived) is None
        assert [id(wrapped) for wrapped in find_wrapped_arrays(derived)] == [id(stored)]


def test_generated_array_wraps_nothing():
    assert unwrap_array(da.ones((4, 4))) is None
    assert find_wrapped_arrays(da.ones((4, 4))) == []
