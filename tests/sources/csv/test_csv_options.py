"""Quoting, repeated names, and the layouts that need ``csv_options``."""

import gzip
import lzma
import re

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from tests.helpers import assert_moments_match
from tests.sources.csv.test_csv import BODY, HEADER, NUMERIC_BODY, STANDARD, X

NAMES = ["a", "b", "c"]
UNITS = HEADER + ",mm,kg,s\n" + BODY
APOSTROPHE_QUOTED = re.sub(r"[^,\n]+", r"'\g<0>'", STANDARD).replace("'n", "'n, ")


@pytest.mark.parametrize("column", [0, 3])
@pytest.mark.parametrize(
    "texts", [("'t Zand", "Sant'"), ("C:\\a,b\\", "d,\\"), ('"a', 'b"'), ("'a'", "'b, c'")]
)
def test_text_does_not_merge_rows(texts, column, write_text):
    frame = pd.DataFrame(X[:200], columns=NAMES)
    frame.insert(column, "town", [texts[0], *"vwxy", texts[1], *"abcd"] * 20)
    assert_moments_match(sp.accumulate(write_text(frame.to_csv(index=False))), X[:200])


@pytest.mark.parametrize(
    "text",
    [
        STANDARD.replace("n150,", '"n150,').replace("n155,", 'n155",'),
        "a,b,c,note\n"
        + "".join(f"{a},{b},{c},{'"' * (i == 290)}x\n" for i, (a, b, c) in enumerate(X)),
    ],
    ids=["paired", "unclosed in the last column"],
)
def test_stray_quote_that_merges_rows_is_refused(text, write_text):
    with pytest.raises(sp.StreamPCAError, match='row (150|290) .* joins .*"quotechar": ""'):
        sp.accumulate(path := write_text(text))
    assert_moments_match(sp.accumulate(path, csv_options={"quotechar": ""}), X)


def test_backslash_escapes(write_text):
    text = re.sub(r"(?m)^(n\d+)", r'"\1 \\"x, y"', STANDARD)
    assert_moments_match(sp.accumulate(write_text(text)), X)


def test_repeated_names_are_numbered_as_in_pandas(write_text):
    for header in "a,b,a", "a,a,a", "a,a,a.1":
        moments = sp.accumulate(path := write_text(f"{header}\n{NUMERIC_BODY}"))
        assert moments.feature_names == list(pd.read_csv(path))
        assert_moments_match(moments, X)


@pytest.mark.parametrize(
    ("text", "options", "names"),
    [
        (UNITS, {"skip_rows": [1]}, NAMES),
        (UNITS.replace("\n", "\r\n"), {"skip_rows": [1], "header": True}, NAMES),
        (UNITS, {"skip_rows": 2, "header": False}, None),
        (UNITS, {"skip_rows": 1, "header": True}, ["mm", "kg", "s"]),
        ('1,2,"3\n' * 400 + STANDARD, {"skip_rows": 400}, NAMES),
        ("400,410,420\n" + NUMERIC_BODY, {"header": True}, ["400", "410", "420"]),
        ("Title\n4,1,2\n" + NUMERIC_BODY, {"header": True}, ["4", "1", "2"]),
        ("# a,b,c\n" + NUMERIC_BODY, {"header": True}, NAMES),
        (STANDARD.replace(",", ":"), {"delimiter": ":"}, NAMES),
        (STANDARD.replace(",", "  "), {"delimiter": " "}, NAMES),
        (STANDARD.replace(",", "^").replace(".", ","), {"delimiter": "^", "decimal": ","}, NAMES),
        (APOSTROPHE_QUOTED, {"quotechar": "'"}, NAMES),
        (STANDARD.encode("utf-16"), {"encoding": "utf-16"}, NAMES),
        (STANDARD.replace("a,", "ö,", 1).encode("cp1252"), {"encoding": "cp1252"}, [*"öbc"]),
    ],
    ids=lambda value: repr(value) if isinstance(value, dict) else "",
)
def test_options_override_detection(text, options, names, write_text):
    path = write_text(text, 700)
    moments = sp.accumulate(path, csv_options=options, workers=2)
    assert_moments_match(moments, X)
    assert moments.feature_names == names
    assert_moments_match(sp.accumulate(path, csv_options=options, rows=slice(205, None)), X[205:])


def test_ambiguous_values_follow_options(write_text):
    path = write_text("a;b\n1,234;5\n2,500;6\n")
    assert_moments_match(sp.accumulate(path, csv_options={"decimal": ","}), [[1.234, 5], [2.5, 6]])
    moments = sp.accumulate(write_text("0,1,2\n" + NUMERIC_BODY), csv_options={"header": False})
    assert_moments_match(moments, [[0, 1, 2], *X])


def test_null_values_extend_the_defaults(write_text):
    missing_rows = "x,?,?,?\n" * 150 + "x,-999,1,1\nx,1,-999.0,1\nx,1,1,NA\nx,1, ? ,1\n"
    path, options = write_text(HEADER + missing_rows + BODY), {"null_values": ["?", -999]}
    assert_moments_match(sp.accumulate(path, csv_options=options, missing="drop"), X)


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("xz", lzma.compress)])
def test_encoding_of_compressed_file(suffix, compress, tmp_path):
    (path := tmp_path / f"t.csv.{suffix}").write_bytes(compress(STANDARD.encode("utf-16")))
    assert_moments_match(sp.accumulate(path, csv_options={"encoding": "utf-16"}), X)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (UNITS, {}, r'"skip_rows": \[1\]'),
        (APOSTROPHE_QUOTED, {}, "quotechar"),
        (re.sub(r"(?m)(?<=\d),([^,\n]*)$", r",'\1'", STANDARD), {}, "column 3 .* quotechar"),
        (STANDARD, {"skip_rows": [5]}, "below the first row of data"),
        (STANDARD, {"skip_rows": 500}, "no rows"),
        ("#\n" + STANDARD, {"skip_rows": 0, "header": True}, "line 1 .* does not have 4 fields"),
        (STANDARD, {"delimiter": ";"}, "No numeric column"),
        ("ö" + STANDARD, {"encoding": "ascii"}, "is not ascii text"),
    ],
    ids=range(8),
)
def test_error_names_options(text, options, message, write_text):
    with pytest.raises(sp.StreamPCAError, match=message) as raised:
        sp.accumulate(write_text(text), csv_options=options)
    assert "csv_options" in str(raised.value)


def test_saved_options_apply_to_update_and_transform(write_text, tmp_path):
    head, state = "".join(UNITS.splitlines(True)[:102]), tmp_path / "m.npz"
    options = {"skip_rows": [1], "encoding": "utf-16"}
    sp.save(sp.pca(write_text(head.encode("utf-16")), 2, csv_options=options), state)
    sp.update(state, path := write_text(UNITS.encode("utf-16")))
    assert_moments_match(model := sp.load(state), X)
    np.testing.assert_allclose(model.transform(path), model.transform(X), atol=1e-12)
