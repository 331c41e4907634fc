"""In-memory pandas, Polars and Arrow tables."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca as sp
from tests.helpers import assert_moments_match, run_python
from tests.sources.tables.samples import FRAME_FACTORIES, X, create_list_table, create_table


@pytest.mark.parametrize("library", FRAME_FACTORIES)
@pytest.mark.parametrize("data", [create_table(), create_list_table()], ids=["columns", "lists"])
def test_frame_as_source_stream_and_batch(library, data):
    create_frame = FRAME_FACTORIES[library]
    model = sp.pca(create_frame(data), 2)
    assert_moments_match(model, X)
    batches = [create_frame(data.slice(start, 300)) for start in (0, 300, 600)]
    assert_moments_match(sp.accumulate(iter(batches)), X)
    accumulator = sp.Accumulator()
    for batch in batches:
        accumulator.update(batch)
    assert_moments_match(accumulator, X)
    assert accumulator.moments.feature_names == model.feature_names
    np.testing.assert_allclose(model.transform(create_frame(data)), model.transform(X), atol=1e-12)
    unnamed_model = sp.pca(X, 2)
    np.testing.assert_allclose(
        unnamed_model.transform(create_frame(data)), unnamed_model.transform(X), atol=1e-12
    )


@pytest.mark.parametrize("library", FRAME_FACTORIES)
@pytest.mark.parametrize(
    "data", [create_table(), create_list_table(), create_table().drop_columns("id")]
)
def test_frame_in_estimator(library, data):
    frame = FRAME_FACTORIES[library](data)
    columns = sp.accumulate(frame).feature_names
    for fitted in (
        sp.StreamingPCA(2, columns=columns).fit(frame),
        sp.StreamingPCA(2, columns=columns).partial_fit(frame[:9]).partial_fit(frame[9:]),
    ):
        assert_moments_match(fitted.moments_, X)
        np.testing.assert_allclose(fitted.transform(frame), fitted.model_.transform(X), atol=1e-12)


def test_weights_from_table(tmp_path):
    pq.write_table(create_table().select(["id", "b"]), tmp_path / "w.parquet")
    assert_moments_match(sp.accumulate(create_table(), weights=tmp_path / "w.parquet"), X, X[:, 1])


@pytest.mark.parametrize(
    "get_column",
    [
        lambda data: data.to_pandas()["emb"],
        lambda data: data.to_pandas()["emb"].to_numpy(),
        lambda data: data.to_pandas(types_mapper=pd.ArrowDtype)["emb"],
        lambda data: pl.from_arrow(data)["emb"],
    ],
)
def test_list_series_is_read_as_matrix(get_column):
    vectors, model = get_column(create_list_table()), sp.pca(create_list_table(), 2)
    assert_moments_match(sp.accumulate(vectors), X)
    np.testing.assert_allclose(model.transform(vectors), model.transform(X), atol=1e-12)
    with pytest.raises(sp.StreamPCAError, match="not a rectangular"):
        sp.accumulate(get_column(pa.table({"emb": [[1.0, 2.0], [3.0]]})))


@pytest.mark.parametrize("name", ["", "*", "^a.*$"])
def test_polars_names_are_literal_and_int128_is_numeric(name):
    frame = pl.DataFrame({"a": [1.0, 2.0, 4.0], "b": ["x", "y", "z"]})
    frame = frame.hstack([pl.Series("wide", [3, 5, 9], pl.Int128)]).rename({"wide": name})
    moments = sp.accumulate(frame)
    assert moments.feature_names == ["a", name]
    assert_moments_match(moments, [[1, 3], [2, 5], [4, 9]])


def test_pandas_does_not_need_pyarrow_and_numpy_does_not_import_narwhals():
    code = """if True:
        import sys
        sys.modules["pyarrow"] = None
        import numpy as np
        import streampca as sp
        assert sp.accumulate([np.eye(3), np.eye(3)]).count == 6
        assert "narwhals" not in sys.modules
        import pandas as pd
        frame = pd.DataFrame({"a": [1.0, 2.0], "b": [3, 5], "text": ["x", "y"]})
        assert sp.accumulate(frame).feature_names == ["a", "b"]
    """
    assert run_python(code).wait() == 0
