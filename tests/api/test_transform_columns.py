"""Applying a model to data whose columns have other names, or none."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca as sp
from tests.helpers import create_rows, run_cli

X = create_rows(50, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
MODEL = sp.pca(FRAME, 2)
SCORES = MODEL.transform(X)
RENAMED = pd.DataFrame({"z": X[:, 2], "other": 1.5, "x": X[:, 0], "y": X[:, 1]})
LABELED = xr.DataArray(RENAMED, dims=("time", "band"))


@pytest.mark.parametrize(
    ("source", "columns"),
    [
        (RENAMED, ["x", "y", "z"]),
        ([RENAMED[:20], RENAMED.iloc[20:, ::-1]], ["x", "y", "z"]),
        (RENAMED.to_numpy(), [2, 3, 0]),
        (RENAMED.set_axis([3, 9, 1, 2], axis=1), [1, 2, 3]),
        (pd.DataFrame({"emb": list(X), "other": list(X + 1)}), "emb"),
        (FRAME[["c", "a", "b"]], ["a", "b", "c"]),
        (FRAME.set_axis(["b", "c", "d"], axis=1), ["b", "c", "d"]),
        (LABELED, [2, 3, 0]),
        (LABELED.chunk(time=20), [2, 3, 0]),
    ],
    ids=range(9),
)
def test_columns_stand_for_features_in_order(source, columns):
    np.testing.assert_allclose(MODEL.transform(source, columns=columns), SCORES, atol=1e-9)


def test_columns_of_one_row():
    for row, columns in (RENAMED.iloc[0], [*"xyz"]), (RENAMED.to_numpy()[0], [2, 3, 0]):
        np.testing.assert_allclose(MODEL.transform(row, columns=columns), SCORES[0], atol=1e-9)


def test_other_methods_take_columns():
    actual, expected = MODEL.monitor(RENAMED, columns=[*"xyz"]), MODEL.monitor(FRAME)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_row_totals_need_as_many_columns_as_the_fit():
    model = sp.pca(FRAME.abs(), 1, preprocess="normalize_total:1")
    scores = model.transform(RENAMED.abs().drop(columns="other"), columns=[*"xyz"])
    np.testing.assert_allclose(scores, model.transform(FRAME.abs()), atol=1e-12)
    with pytest.raises(sp.StreamPCAError, match="normalize_total sums each row over the 3"):
        model.transform(RENAMED.abs(), columns=[*"xyz"])


@pytest.mark.parametrize("columns", [["b", "a", "c"], [1, 0, 2]])
def test_permuted_feature_names_are_refused(columns):
    with pytest.raises(sp.StreamPCAError, match="'b', 'a'.* in another order.* omit columns"):
        MODEL.transform(FRAME, columns=columns)


def test_wrong_column_count_is_refused():
    with pytest.raises(sp.StreamPCAError, match="columns selects 2 columns .* has 3 features"):
        MODEL.transform(RENAMED, columns=["x", "y"])


def test_command_takes_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sp.save(MODEL, "m.npz")
    RENAMED.to_csv("t.csv", index=False, header=False)
    run_cli("transform m.npz t.csv -o s.npy --columns 2,3,0")
    np.testing.assert_allclose(np.load("s.npy"), SCORES, atol=1e-9)
