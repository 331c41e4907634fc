import dask.array as da
import numpy as np
import pytest
import zarr

import streampca as sp
from tests.helpers import create_rows, snapshot_directory

X = create_rows(40, 3)


@pytest.mark.parametrize(
    ("dtype", "convert"),
    [(complex, np.real), (np.dtypes.StringDType(), lambda block: block.astype(float))],
    ids=["complex", "text"],
)
def test_output_may_not_replace_non_real_zarr_array_in_graph(tmp_path, dtype, convert):
    zarr.create_array(path := tmp_path / "x.zarr", data=X.astype(dtype), chunks=(10, 3))
    array, model = da.from_zarr(path).map_blocks(convert, dtype=float), sp.pca(X, 2)
    before = snapshot_directory(tmp_path)
    with pytest.raises(sp.StreamPCAError, match="also an input"):
        model.transform(array, path)
    assert snapshot_directory(tmp_path) == before
    model.transform(array, tmp_path / "scores.npy")
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), model.transform(X), atol=1e-12)
