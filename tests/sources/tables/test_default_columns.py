"""Which columns of a table are the data: identifiers, vectors, numeric strings and labels."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca as sp
from streampca.schema import table
from tests.helpers import assert_moments_match, create_rows
from tests.sources.tables.samples import FRAME_FACTORIES, WRITERS

X = create_rows(100, 3, offset=0)
MEASUREMENTS = dict(zip("abc", X.T, strict=True))
ROW_NUMBERS = np.arange(100)
RAGGED = [row[: 1 + index % 3].tolist() for index, row in enumerate(X)]
SPARK_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
TYPED_FORMATS = ["t.parquet", "t.arrow", "pandas", "pandas on arrow", "polars"]


@pytest.fixture(params=TYPED_FORMATS)
def create_source(request, tmp_path):
    def convert_columns(**columns):
        if request.param in FRAME_FACTORIES:
            return FRAME_FACTORIES[request.param](pa.table(columns))
        WRITERS[request.param](pa.table(columns), tmp_path / request.param)
        return tmp_path / request.param

    return convert_columns


with_csv = pytest.mark.parametrize("create_source", [*TYPED_FORMATS, "t.csv"], indirect=True)


@with_csv
def test_integer_identifiers_are_left_out(create_source):
    identifiers = dict.fromkeys(["id", "user_id", "Sample ID", "PassengerId"], ROW_NUMBERS)
    source = create_source(**identifiers, **MEASUREMENTS, pipe_id=X[:, 0], grid=ROW_NUMBERS)
    moments = sp.accumulate(source)
    assert moments.feature_names == ["a", "b", "c", "pipe_id", "grid"]
    assert moments.features.left_out == tuple(identifiers)
    assert_moments_match(sp.accumulate(source, columns=["id", "a"]), np.c_[ROW_NUMBERS, X[:, 0]])


def test_identifier_types_that_are_read_as_floats():
    frame = pd.DataFrame(MEASUREMENTS).assign(
        id=pd.array([None, *range(99)], "Int64"), row_id=ROW_NUMBERS.astype(object)
    )
    assert_moments_match(sp.accumulate(frame), X)
    decimals = pa.table({"id": list(map(Decimal, range(100))), **MEASUREMENTS})
    assert_moments_match(sp.accumulate(decimals), X)


def test_identifier_in_csv_does_not_depend_on_earlier_files(tmp_path):
    for values, names in [("1", ["a"]), ("1.5", ["id", "a"]), ("1", ["a"])]:
        (tmp_path / "t.csv").write_text(f"id,a\n{values},2\n3,4\n")
        assert sp.accumulate(tmp_path / "t.csv").feature_names == names


@pytest.mark.parametrize("preprocess", [None, "normalize_total:10"])
def test_state_that_included_identifier_continues(preprocess, tmp_path, monkeypatch):
    frame = pd.DataFrame({"id": ROW_NUMBERS, **MEASUREMENTS, "note": "x"})
    frame[["a", "b", "c"]] += 10
    values, state = frame.iloc[:, :4].to_numpy(), tmp_path / "m.npz"
    (directory := tmp_path / "data").mkdir()
    frame[:60].to_parquet(directory / "0.parquet")
    with monkeypatch.context() as patch:  # Release 0.1.0 had no identifiers.
        patch.setattr(table.Field, "is_identifier", False)
        patch.setattr(table, "_intern_schema", table.TableSchema)
        patch.setattr("streampca.batches.arrow._schema_cache", [])
        sp.save(sp.pca(directory, 2, exclude="c", preprocess=preprocess), state)
    frame[60:].to_parquet(directory / "1.parquet")
    sp.update(state, directory, exclude="c")
    model, expected = sp.load(state), sp.pca(values, 2, exclude=3, preprocess=preprocess)
    assert model.feature_names == ["id", "a", "b"]
    np.testing.assert_allclose(model.transform(directory), expected.transform(values), atol=1e-9)


@with_csv
@pytest.mark.parametrize("name", ["id", "label"])
@pytest.mark.parametrize("vectors", [RAGGED, [[7] * (2 + i % 3) for i in range(100)]], ids=range(2))
def test_unusable_vectors_are_not_replaced_by_an_integer_column(name, vectors, create_source):
    with pytest.raises(sp.StreamPCAError, match="'emb'"):
        sp.accumulate(create_source(**{name: ROW_NUMBERS, "emb": vectors}))


@with_csv
def test_unusable_vectors_beside_measurements(create_source):
    assert_moments_match(sp.accumulate(create_source(**MEASUREMENTS, emb=RAGGED)), X)
    source = create_source(score=X[:, 0], emb=list(map(str, X.tolist())))
    with pytest.raises(sp.StreamPCAError, match="'emb' .* vectors .* only 'score' .* exclude="):
        sp.accumulate(source)
    assert_moments_match(sp.accumulate(source, exclude="emb"), X[:, :1])


def test_struct_of_floats_is_not_replaced_by_an_integer_column(create_source):
    with pytest.raises(sp.StreamPCAError, match="'point' .* only 'label'"):
        sp.accumulate(create_source(label=ROW_NUMBERS, point=[{"x": x, "y": y} for x, y, _ in X]))


def test_numeric_strings_are_refused_or_selected(create_source):
    text = ["NA", None, *map(str, X[2:, 2].tolist())]
    source = create_source(a=X[:, 0], b=X[:, 1], c=text, zip=["00123"] * 100, note=["x"] * 100)
    with pytest.raises(sp.StreamPCAError, match="'c' .* numbers stored as text.* columns="):
        sp.accumulate(source)
    assert_moments_match(sp.accumulate(source, exclude="c"), X[:, :2])
    assert_moments_match(sp.accumulate(source, columns=[*"cab"], missing="drop"), X[2:, [2, 0, 1]])
    with pytest.raises(sp.StreamPCAError, match="'note' .* 'x' at row 5"):
        sp.accumulate(source, columns="note", rows=slice(5, None))


def test_accumulator_refuses_numeric_strings():
    frame = pd.DataFrame({"row": ROW_NUMBERS, "a": X[:, 0].astype(str)})
    with pytest.raises(sp.StreamPCAError, match="'a' .* numbers stored as text"):
        sp.Accumulator().update(frame)


def test_spark_vectors(create_source):
    expected = X.copy()
    expected[::2, 1] = 0
    vectors = [
        {"type": 1, "values": row}
        if row[1]
        else {"type": 0, "size": 3, "indices": [0, 2], "values": row[::2]}
        for row in expected.tolist()
    ]
    source = create_source(id=ROW_NUMBERS, features=pa.array([None, *vectors[1:]], SPARK_VECTOR))
    assert_moments_match(sp.accumulate(source, missing="drop"), expected[1:])
    dense = create_source(features=pa.array(vectors[1::2], SPARK_VECTOR))
    assert_moments_match(sp.accumulate(dense), expected[1::2])
    for change, message in [({"size": 4}, "4 values at row 90"), ({"indices": [0, 3]}, "indices")]:
        invalid = pa.array([*vectors[:90], vectors[90] | change], SPARK_VECTOR)
        with pytest.raises(sp.StreamPCAError, match=message):
            sp.accumulate(create_source(features=invalid))


@pytest.mark.parametrize("is_file", [False, True])
def test_numbers_select_pandas_labels(is_file, tmp_path):
    source = frame = pd.DataFrame(X, columns=[2, 0, 1])
    if is_file:
        pq.write_table(pa.table(frame), source := tmp_path / "t.parquet")
    for columns in [0, 1], range(2), frame.columns[1:], slice(1, 3), [False, True, True]:
        assert_moments_match(sp.accumulate(source, columns=columns), frame[[0, 1]].to_numpy())
    assert_moments_match(sp.accumulate(source, exclude=2), X[:, 1:])
    sp.pca(source, 1).transform(source, tmp_path / "s.parquet", keep=0)
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "s.parquet")["0"], frame[0])


def test_numbers_that_are_not_labels():
    frame = pd.DataFrame(X, columns=[1, 400.5, 410])
    assert_moments_match(sp.accumulate(frame, columns=[410, 400.5]), X[:, [2, 1]])
    assert_moments_match(sp.accumulate(frame, columns=[2, 0]), X[:, [2, 0]])
    with pytest.raises(sp.StreamPCAError, match="both the column label 1 and 0"):
        sp.accumulate(frame, columns=[0, 1])


def test_default_labels_are_aligned_with_permuted_labels():
    frame = pd.DataFrame(X)
    permuted = frame[[2, 0, 1]]
    moments = sp.Accumulator().update(permuted).update(frame).moments
    assert_moments_match(moments, np.vstack([permuted, permuted]))
    with pytest.raises(sp.StreamPCAError, match="order is ambiguous"):
        sp.Accumulator().update(frame).update(permuted)


@pytest.mark.parametrize("value", [[0], [640, 480]])
def test_short_integer_list_does_not_displace_floats(value, create_source):
    source = create_source(**MEASUREMENTS, size=[value] * 100)
    assert_moments_match(sp.accumulate(source), X)
    assert sp.accumulate(source, exclude=[*"abc"]).mean.tolist() == value


@pytest.mark.parametrize("value", [[0.5, 1.5], [0] * 9 + [1]])
def test_list_beside_floats_is_ambiguous(value):
    source = pa.table({**MEASUREMENTS, "extra": [value] * 100})
    with pytest.raises(sp.StreamPCAError, match="columns='extra' or exclude='extra'"):
        sp.accumulate(source)
    assert_moments_match(sp.accumulate(source, exclude="extra"), X)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_binary_vectors_are_not_replaced_by_integer_columns(dtype, create_source):
    vectors = [row.tobytes() for row in np.tile(X, 12).astype(dtype)]
    with pytest.raises(sp.StreamPCAError, match="'emb' .* vectors .* only 'rowid'"):
        sp.accumulate(create_source(rowid=ROW_NUMBERS, year=ROW_NUMBERS, emb=vectors))


def test_binary_hashes_are_left_out():
    hashes = [np.random.default_rng(seed).bytes(16) for seed in range(100)]
    assert_moments_match(sp.accumulate(pa.table({"a": X[:, 0], "hash": hashes})), X[:, :1])


@pytest.mark.parametrize("name", [None, "site"])
def test_unnamed_index_levels_are_left_out(name, tmp_path):
    levels = [pd.Index(["x", "y"] * 50, name=name), ROW_NUMBERS // 10, ROW_NUMBERS % 10]
    pd.DataFrame(MEASUREMENTS).set_index(levels).to_csv(path := tmp_path / "t.csv")
    for source in path, pd.read_csv(path):
        assert_moments_match(sp.accumulate(source), X)
