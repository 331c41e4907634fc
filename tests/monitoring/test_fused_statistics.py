"""Monitoring gives the same results with the compiled kernel as without it."""

import ml_dtypes
import numpy as np
import pytest

import streampca as sp
from streampca.monitoring.distances import Distances


@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
@pytest.mark.parametrize(
    "options", [{}, {"standardize": True, "center": False}, {"solver": "krylov"}]
)
def test_statistics_and_outliers_equal_the_general_path(missing, options, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((12_000, 13)) @ rng.standard_normal((13, 13)) + 50
    x[:, 4] = 0.1
    model = sp.pca(x[:2000], 3, missing=missing, **options)
    x[[5, 7000], [2, 8]] += 100
    x[900, 4] = 0.2
    if missing != "error":
        x[[5, 11, 11_999], [3, 0, 12]] = np.nan

    def compute_results():
        report = model.odd_rows(x, workers=1)
        return model.monitor(x, workers=1), report

    statistics, report = compute_results()
    monkeypatch.setattr(Distances, "compute_fused_statistics", lambda *_: None)
    expected_statistics, expected = compute_results()
    np.testing.assert_allclose(statistics, expected_statistics, rtol=1e-11)
    assert str(report) == str(expected)
    assert {900, 7000} <= {outlier.row for outlier in report.rows}


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_invalid_value_is_located(value):
    x = np.random.default_rng(0).standard_normal((12_000, 13))
    model, x[11_000, 6] = sp.pca(x, 3), value
    with pytest.raises(sp.StreamPCAError, match="row 11,?000"):
        model.monitor(x, workers=1)


def test_constant_rounded_to_bfloat16_is_not_an_outlier():
    x = np.c_[np.random.default_rng(0).standard_normal((300, 2)), np.full(300, 0.1)]
    assert sp.pca(x, 1).odd_rows(x.astype(ml_dtypes.bfloat16)).rows == []
