"""Numeric headers, placeholders, decimal commas and empty rows."""

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from streampca.sources.csv.dialect import Dialect
from tests.helpers import assert_moments_match

BANDS = [443, 490, 560, 665, 705, 842]
VALUES = np.random.default_rng(0).random((30, 6))
NUMBERED = [f"s{index}" for index in range(30)]
WORDS = [first + second for first in "abcde" for second in "uvwxyz"]


@pytest.mark.parametrize(
    ("name", "labels", "columns", "values"),
    [
        ("sample", NUMBERED, [400.5, 401.5, 402.5], VALUES[:2, :3]),
        ("sample", NUMBERED, BANDS[:3], VALUES[:, :3] * 3000),
        ("sample", WORDS, BANDS, (VALUES * 3000).astype(int)),
        ("leaf", NUMBERED, [0.44, 0.49, 0.56, 0.66, 0.86, 1.6], VALUES),
        (None, WORDS, BANDS[::-1], VALUES * 3000),
    ],
    ids=range(5),
)
def test_numeric_header_above_text_labels(name, labels, columns, values, write_text):
    frame = pd.DataFrame(values, pd.Index(labels[: len(values)], name=name), columns)
    moments = sp.accumulate(write_text(frame.to_csv()))
    assert moments.feature_names == list(map(str, columns))
    assert_moments_match(moments, values)


def test_numeric_header_without_text_evidence_is_ambiguous(write_text):
    path = write_text(pd.DataFrame(VALUES * 3000, pd.Index(WORDS, name="leaf"), BANDS).to_csv())
    with pytest.raises(sp.StreamPCAError, match="whether line 1 .* header.*csv_options"):
        sp.accumulate(path)


@pytest.mark.parametrize("labels", [NUMBERED, WORDS, ["control", *NUMBERED[1:]]], ids=range(3))
def test_headerless_file_with_monotonic_first_row(labels, write_text):
    values = np.vstack([np.sort(VALUES[0, :4]), VALUES[1:, :4]])
    path = write_text(pd.DataFrame(values, labels).to_csv(header=False))
    assert_moments_match(sp.accumulate(path), values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n1,5\n2,5\n", [[1.5], [2.5]]),
        ("1,5\n2,5\n", [[1.5], [2.5]]),
        ("mass, kg\n1,5\n2\n", [[1.5], [2]]),
        ("1,5 2,5\n3,5 1,5\n", [[1.5, 2.5], [3.5, 1.5]]),
        ('a,b\n"1,5",2\n3,4\n', [[1.5, 2], [3, 4]]),
    ],
)
def test_decimal_comma_is_a_delimiter_only_if_quoted(text, expected, write_text):
    assert_moments_match(sp.accumulate(write_text(text), csv_options={"decimal": ","}), expected)


@pytest.mark.parametrize(("placeholder", "row_count"), [("-", 60), ("n.d.", 300), ("failed", 90)])
def test_leading_placeholders_do_not_exclude_column(placeholder, row_count, write_text):
    path = write_text("a,strand,b\n" + f"1,-,{placeholder}\n" * row_count + "2,+,3.5\n4,-,1\n")
    with pytest.raises(sp.StreamPCAError, match=f"'{placeholder}' at row 0 .*null_values"):
        sp.accumulate(path)
    moments = sp.accumulate(path, csv_options={"null_values": [placeholder]}, missing="drop")
    assert_moments_match(moments, [[2, 3.5], [4, 1]])


@pytest.mark.parametrize(("delimiter", "has_header"), [(",", True), ("\t", True), (";", False)])
def test_empty_rows_are_missing_values_unless_trailing(delimiter, has_header, write_text):
    values = np.insert(VALUES, [0, 3, *[20] * 400], np.nan, axis=0)
    frame = pd.DataFrame(values, columns=[*"abcdef"])
    text = frame.to_csv(sep=delimiter, index=False, header=has_header)
    path = write_text(text + f"{delimiter * 5}\n" * 400, 700)
    model = sp.pca(path, 1, missing="drop")
    assert_moments_match(model.moments, VALUES)
    assert model.moments.dropped == 402
    np.testing.assert_allclose(model.transform(path), model.transform(values), atol=1e-12)


def test_trailing_empty_row_is_counted_after_an_append(write_text, tmp_path):
    text = "a,b\n1,2\n3,5\n,\n"
    sp.update(state := tmp_path / "m.npz", write_text(text), missing="drop")
    moments = sp.update(state, write_text(text + "4,9\n,\n")).moments
    assert_moments_match(moments, [[1, 2], [3, 5], [4, 9]])
    assert moments.dropped == 1


def test_state_that_skipped_empty_rows_is_refused_or_replaced(write_text, tmp_path, monkeypatch):
    text, state = "a,b\n1,2\n,\n3,5\n", tmp_path / "m.npz"
    with monkeypatch.context() as patch:  # Release 0.1.0 skipped empty rows.
        patch.setattr(Dialect, "is_empty_row", lambda *_: False)
        sp.update(state, write_text(text), missing="drop")
    with pytest.raises(sp.StreamPCAError, match='on_change="replace"'):
        sp.update(state, path := write_text(text + "4,9\n"))
    moments = sp.update(state, path, on_change="replace").moments
    assert_moments_match(moments, [[1, 2], [3, 5], [4, 9]])


def test_update_that_starts_to_read_empty_rows_counts_each_row_once(write_text, tmp_path):
    text, state = "a,b\n1,2\n,\n3,5\n", tmp_path / "m.npz"
    assert sp.update(state, write_text(text)).count == 2
    path = write_text(text + "4,9\n")
    with pytest.raises(sp.StreamPCAError):
        sp.update(state, path, missing="drop")
    assert_moments_match(sp.update(state, path).moments, [[1, 2], [3, 5], [4, 9]])
