import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import streampca as sp
from tests.helpers import create_rows, drop_scatter_matrix, write_zarr
from tests.monitoring.sensor_data import TRAINING_ROWS


@pytest.mark.parametrize(
    "pca_options",
    [
        {},
        {"whiten": True, "ddof": 1},
        {"standardize": True, "feature_weights": [1, 2, 3, 0.5, 1, 1]},
        {"center": False},
    ],
)
def test_statistics_match_their_definitions(pca_options):
    x, weights = create_rows(offset=5), np.arange(500) % 3
    model = sp.pca(x, 2, weights=weights, **pca_options)
    scores, residuals = model.transform(x), x - model.inverse_transform(model.transform(x))
    centered = x - np.average(x, axis=0, weights=weights)
    inverse = np.linalg.inv(np.cov(x.T, fweights=weights, ddof=model.ddof))
    expected = np.c_[
        ((residuals * model.factors) ** 2).sum(axis=1),
        (scores**2 / (1 if model.pca_options.whiten else model.variances)).sum(axis=1),
        np.sqrt(np.sum(centered @ inverse * centered, axis=1)),
    ]
    assert_allclose(model.monitor(x), expected, rtol=1e-11)
    assert not model.odd_rows(x).n_odd


def test_statistics_agree_across_input_and_output_types():
    x = np.round(TRAINING_ROWS * 1024) / 1024
    model = sp.pca(x, 3)
    expected = model.monitor(x)
    model.monitor(write_zarr("x.zarr", x), "out.npy", workers=2)
    model.monitor(x, "out.csv")
    assert list(pd.read_csv("out.csv")) == ["error", "t2", "mahalanobis"]
    augmented = np.c_[x + 2.0**32, np.full(2000, np.nan), np.full(2000, 7.0), x[:, 0]]
    for result in (
        np.load("out.npy"),
        model.monitor(da.from_array(x, (300, 4))).compute(),
        model.monitor(sparse.csr_array(x)),
        sp.pca(augmented, 3, exclude=[12]).monitor(augmented),
    ):
        assert_allclose(result, expected, rtol=1e-9)
    diagonal_only = drop_scatter_matrix(model).monitor(x)
    assert_allclose(diagonal_only[:, :2], expected[:, :2], rtol=1e-13)
    assert np.isnan(diagonal_only[:, 2]).all()
    preprocessed = sp.pca(x, 3, preprocess="log1p").monitor(x)
    assert_allclose(preprocessed, sp.pca(np.log1p(x), 3).monitor(np.log1p(x)), rtol=1e-9)
