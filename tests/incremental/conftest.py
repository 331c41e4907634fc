import pytest
import zarr

import streampca as sp
from tests.helpers import write_zarr
from tests.incremental.rows import X


@pytest.fixture
def state_path(tmp_path):
    return tmp_path / "m.npz"


@pytest.fixture(params=[{"chunks": (64, 6)}, {"chunks": (16, 2), "shards": (64, 6)}], ids=str)
def fitted_store(request, tmp_path, state_path):
    """Return the path and array of a store whose 300 rows are in the state file."""
    path = write_zarr(tmp_path / "x.zarr", X[:300], **request.param)
    sp.update(state_path, path, 2, ddof=1)
    return path, zarr.open_array(path)
