import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca as sp
from tests.helpers import create_rows


@pytest.mark.parametrize("ddof", [0, 1])
def test_standardized_variances_are_correlation_eigenvalues(ddof):
    x = np.c_[create_rows(feature_count=4) * [1, 1e6, 1e-6, 3], np.full(500, 0.1)]
    model = sp.pca(x, standardize=True, ddof=ddof)
    expected = np.linalg.eigvalsh(np.corrcoef(x[:, :4].T))[::-1]
    np.testing.assert_allclose(model.variances, [*expected, 0], rtol=1e-11)
    np.testing.assert_allclose(model.transform(x).var(0, ddof=ddof), model.variances, rtol=1e-11)
    np.testing.assert_allclose(model.inverse_transform(model.transform(x)), x, rtol=1e-14)


def test_feature_weights_are_aligned_by_label(tmp_path):
    values, weights = create_rows(60, 12).reshape(60, 3, 4), np.array([1.0, 2, 5])
    latitudes = np.array([0.1, 10.1, 20.1])
    field = xr.DataArray(values, {"lat": latitudes.astype("f4")}, ("time", "lat", "lon"))
    reversed_weights = xr.DataArray(weights, {"lat": latitudes})[::-1]
    sp.save(model := sp.pca(field, 2, feature_weights=reversed_weights), tmp_path / "m.npz")
    np.testing.assert_allclose(model.variances, sp.pca(values * weights[:, None], 2).variances)
    assert sp.load(tmp_path / "m.npz").pca_options == model.pca_options
    frame, named_weights = (
        pd.DataFrame(values[:, 0, :3], columns=[*"abc"]),
        pd.Series({"c": 0, "b": 3, "a": 1}),
    )
    assert sp.pca(frame, feature_weights=named_weights).feature_weights.tolist() == [1, 3, 0]
    with pytest.raises(sp.StreamPCAError, match="none for a"):
        sp.pca(frame, feature_weights=named_weights.rename({"a": "z"}))
