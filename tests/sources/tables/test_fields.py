"""Column types, list columns, nulls and index columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca as sp
from tests.helpers import assert_moments_match
from tests.sources.tables.samples import FRAME_FACTORIES, NAMES, WRITERS, X, create_list_table


@pytest.mark.parametrize("list_type", [pa.list_(pa.float32(), 4), pa.large_list(pa.float32())])
@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_list_column_is_default_selection(list_type, name, tmp_path):
    x = X.astype("f4")
    WRITERS[name](create_list_table(x, list_type), path := tmp_path / name)
    model = sp.pca(path, 2)
    assert_moments_match(model, x)
    assert model.moments.features.left_out == ("id", "text")
    assert model.transform(path).dtype == np.float32
    mixed = sp.accumulate(path, columns=["emb[2]", "id", "emb[0]"])
    assert_moments_match(mixed, np.c_[x[:, 2], np.arange(900), x[:, 0]])
    assert "id" not in mixed.features.left_out
    with pytest.raises(sp.StreamPCAError, match="No numeric column .* 'id'"):
        sp.accumulate(path, exclude="emb")


def test_tensor_column_and_multiple_list_columns():
    cubes = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(-1, 2, 2))
    data = pa.table({"cube": cubes, "nested": pa.array((X + 1).reshape(-1, 2, 2).tolist())})
    assert_moments_match(sp.accumulate(data, columns="cube"), X)
    assert_moments_match(sp.accumulate(data, exclude="cube"), X + 1)
    with pytest.raises(sp.StreamPCAError, match="several list columns: 'cube', 'nested'"):
        sp.accumulate(data)


@pytest.mark.parametrize("library", ["arrow", "pandas", "pandas on arrow", "polars", "parquet"])
def test_null_and_ragged_lists(library, tmp_path):
    def create_source(rows):
        tokens = [[1] * (row % 5) for row in range(len(rows))]
        data = pa.table({"tokens": tokens, "emb": rows})
        pq.write_table(data, tmp_path / "t.parquet")
        return (
            FRAME_FACTORIES[library](data) if library in FRAME_FACTORIES else tmp_path / "t.parquet"
        )

    rows = [None] * 70 + X[70:].tolist()
    rows[-1][1] = None
    moments = sp.accumulate(create_source(rows), missing="drop")
    assert_moments_match(moments, X[70:-1])
    assert moments.features.left_out == ("tokens",)
    with pytest.raises(sp.StreamPCAError, match="'tokens' .* lists of unequal length"):
        sp.accumulate(create_source(rows), columns="tokens")
    for row in 71, 800:
        with pytest.raises(sp.StreamPCAError, match=f"'emb' .* 3 values at row {row}, .* have 4"):
            sp.accumulate(create_source([*rows[:row], [1.0] * 3, *rows[row:]]), missing="drop")


@pytest.mark.parametrize("library", ["arrow", "pandas", "pandas on arrow", "polars", "parquet"])
def test_column_types_and_nulls(library, tmp_path):
    data = pa.table(
        {
            "day": pa.array([1, 2, 3, 4], pa.date32()),
            "money": [Decimal("0.10"), Decimal("1234.57"), None, Decimal("-3.30")],
            "half": np.array([0.5, 1.5, 2, -4], "f2"),
            "count": [1, 5, None, 2],
            "flag": [True, False, None, True],
            "kind": pa.array([1, 2, 1, 2]).cast(pa.string()).dictionary_encode(),
        }
    )
    pq.write_table(data, tmp_path / "t.parquet")
    source = (
        FRAME_FACTORIES[library](data) if library in FRAME_FACTORIES else tmp_path / "t.parquet"
    )
    moments = sp.accumulate(source, missing="drop")
    assert_moments_match(moments, [[0.1, 0.5, 1, 1], [1234.57, 1.5, 5, 0], [-3.3, -4, 2, 1]])
    assert moments.features.left_out == ("day", "kind")
    with pytest.raises(sp.StreamPCAError, match=r"NaN at row 2, column 1 \('money'\)"):
        sp.accumulate(source)


def test_index_columns_are_excluded(tmp_path):
    frame = pd.DataFrame(X, columns=NAMES, index=pd.Index(np.arange(900) ** 2, name="key"))
    frame.to_parquet(tmp_path / "named.parquet")
    frame.rename_axis(None).to_parquet(tmp_path / "unnamed.parquet")
    frame.rename_axis(None).to_csv(tmp_path / "t.csv")
    read_back = frame.rename_axis("Unnamed: 0").reset_index()
    for source in *tmp_path.iterdir(), read_back:
        assert_moments_match(moments := sp.accumulate(source), X)
        assert len(moments.features.left_out) == 1
    assert sp.accumulate(tmp_path / "named.parquet", columns=["key", "a"]).mean[0] > 1e5
