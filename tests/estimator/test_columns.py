"""The estimator uses the columns that scikit-learn's PCA uses, or raises where it raises."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.decomposition import PCA

import streampca as sp
from tests.helpers import create_rows

X = create_rows(20, 3)
FRAME = pd.DataFrame(X, columns=list("abc"))
INDICES = np.arange(20)


@pytest.mark.parametrize(
    "data",
    [
        FRAME.assign(id=INDICES),
        FRAME.assign(user_id=INDICES, flag=INDICES > 5),
        FRAME.assign(a=FRAME.a.map(repr)),
        FRAME.assign(a=FRAME.a.map(repr).astype(object)),
        FRAME.assign(level=pd.Categorical(INDICES % 3)),
        FRAME.assign(count=pd.array(INDICES, "Int64")),
        FRAME.rename(columns={"a": "Unnamed: 0"}),
        FRAME.set_axis([2, 0, 1], axis=1),
        pl.from_pandas(FRAME.assign(id=INDICES)),
        X.astype(str),
        X.astype(object),
    ],
)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_uses_the_columns_of_sklearn(data, method):
    estimator, reference = getattr(sp.StreamingPCA(2), method)(data), PCA(2).fit(data)
    np.testing.assert_allclose(estimator.components_, reference.components_, atol=1e-9)
    np.testing.assert_allclose(estimator.transform(data), reference.transform(data), atol=1e-9)
    assert estimator.score(data) == pytest.approx(reference.score(data))


@pytest.mark.parametrize(
    "data",
    [
        FRAME.assign(label="text"),
        FRAME.assign(time=pd.date_range("2020", periods=20)),
        FRAME.assign(vector=list(X)),
        FRAME.assign(empty=np.nan),
        FRAME.set_axis(["a", 1, "c"], axis=1),
        pl.from_pandas(FRAME.assign(label="text")),
        np.c_[X, np.full(20, np.nan)],
    ],
)
def test_raises_where_sklearn_raises(data):
    with pytest.raises((TypeError, ValueError)) as expected:
        PCA(2).fit(data)
    for method in sp.StreamingPCA(2).fit, sp.StreamingPCA(2).partial_fit:
        with pytest.raises(expected.type):
            method(data)


def test_more_components_than_rows_are_refused():
    with pytest.raises(ValueError, match="more than the data's 2 sample"):
        sp.StreamingPCA(3).fit(X[:2])


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_exclude_leaves_out_no_other_column(method):
    frame = FRAME.assign(id=INDICES, label="text")
    estimator = getattr(sp.StreamingPCA(2, exclude="label"), method)(frame)
    expected = PCA(2).fit_transform(frame.drop(columns="label"))
    np.testing.assert_allclose(estimator.transform(frame), expected, atol=1e-9)


def test_parameters_are_used_or_refused():
    for call, message in [
        (lambda: sp.StreamingPCA(solver="gram").partial_fit(X), "does not apply to partial_fit"),
        (lambda: sp.StreamingPCA(variable="a").fit(X), "variable"),
        (lambda: sp.StreamingPCA(variable="a").partial_fit(X), "variable"),
        (lambda: sp.StreamingPCA(csv_options={"header": True}).fit(X), "csv_options"),
        (lambda: sp.StreamingPCA().fit(X).set_params(columns=[0]).partial_fit(X), "columns has"),
        (lambda: sp.StreamingPCA().fit(X).set_params(device="tpu").transform(X), "device"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            call()
    estimator = sp.StreamingPCA().fit(X).set_params(missing="mean")
    np.testing.assert_allclose(estimator.transform(np.full((1, 3), np.nan)), 0, atol=1e-12)


def test_masked_values_are_missing():
    rows = np.ma.masked_equal([[1, 2], [3, -9], [4, 7.0], [5, 1]], -9)
    for data in rows, list(rows):
        np.testing.assert_allclose(sp.StreamingPCA(1, missing="drop").fit(data).mean_, 10 / 3)
