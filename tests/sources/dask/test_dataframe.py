"""Dask data frames."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import streampca as sp
from tests.helpers import assert_moments_match
from tests.sources.tables.samples import NAMES, X, create_list_table, create_table, split_weights


def test_dask_frame_selections_weights_and_transform(tmp_path):
    for part in range(3):
        pq.write_table(create_table(X[part * 300 :][:300]), tmp_path / f"{part}.parquet")
    frame = dd.read_parquet(tmp_path)
    model = sp.pca(frame, 2)
    assert_moments_match(model, X)
    assert model.feature_names == NAMES
    expected = X[X[:, 0] > 1000]
    assert_moments_match(
        sp.accumulate(frame[frame.a > 1000], weights="b"), *split_weights(expected)
    )
    assert_moments_match(sp.accumulate(frame, columns=["c"], rows=slice(250, 700)), X[250:700, 2:3])
    assert_moments_match(sp.StreamingPCA().fit(frame).moments_, X)
    np.testing.assert_allclose(model.transform(frame), model.transform(X), atol=1e-12)
    assert_moments_match(sp.accumulate(dd.from_array(X, 300), columns=[2, 0]), X[:, [2, 0]])
    pq.write_table(create_list_table(), tmp_path / "e.pq")
    assert_moments_match(
        sp.accumulate(dd.read_parquet(tmp_path / "e.pq", dtype_backend="pyarrow")), X
    )


def test_dask_frame_is_computed_once():
    calls = []

    def create_partition(index):
        calls.append(index)
        return pd.DataFrame(X[index * 300 :][:300], columns=NAMES)

    frame = dd.from_map(create_partition, range(3), meta=pd.DataFrame(X[:0], columns=NAMES))
    assert_moments_match(sp.accumulate(frame), X)
    assert sorted(calls) == [0, 1, 2]


def test_numeric_strings_are_not_dropped_in_favor_of_a_label():
    frame = dd.from_pandas(pd.DataFrame({"label": range(9), "a": ["1.5"] * 9}), 2)
    with pytest.raises(sp.StreamPCAError, match="numbers stored as text"):
        sp.accumulate(frame)
