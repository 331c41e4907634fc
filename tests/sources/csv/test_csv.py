"""CSV and TSV files in the dialects and layouts that common programs write."""

import bz2
import gzip
import lzma
import os
import re

import numpy as np
import pyarrow as pa
import pytest

import streampca as sp
from streampca.sources.csv import layout
from tests.helpers import (
    REFERENCE_DATA_DIRECTORY,
    assert_moments_match,
    create_rows,
    load_reference_results,
    measure_peak_bytes,
    requires_reference_data,
)

X = np.round(create_rows(300, 3, offset=0), 2)
HEADER = "name,a,b,c\n"
BODY = "".join(f"n{i},{a},{b},{c}\n" for i, (a, b, c) in enumerate(X))
STANDARD = HEADER + BODY
NUMERIC_BODY = re.sub(r"(?m)^n\d+,", "", BODY)


def use_decimal_commas(text):
    return text.replace(",", ";").replace(".", ",")


VARIANTS = {
    "semicolons": STANDARD.replace(",", ";"),
    "decimal commas": use_decimal_commas(STANDARD),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', STANDARD),
    "tabs": STANDARD.replace(",", "\t"),
    "tabs and decimal commas": use_decimal_commas(STANDARD).replace(";", "\t"),
    "pipes": STANDARD.replace(",", "|"),
    "spaces": STANDARD.replace(",", "   ").replace("\n", " \n "),
    "BOM": "\ufeffa,b,c\n" + NUMERIC_BODY,
    "CRLF": STANDARD.replace("\n", "\r\n"),
    "CR": STANDARD.replace("\n", "\r"),
    "no final line ending": STANDARD.strip(),
    "title": "Survey, spring 2024\n\n" + STANDARD,
    "padded title": "Survey,,,\n,,,\n" + STANDARD,
    "sep line": "sep=;\n" + use_decimal_commas(STANDARD),
    "comments": "# made by a logger, v2\n" + STANDARD.replace("n200,", "# restart\nn200,"),
    "names with a hash": STANDARD.replace("\nn", "\n#"),
    "blank rows": STANDARD.replace("\nn1", "\n\n  \n,,,\nn1") + ',"",,\n\n',
    "padded values": STANDARD.replace(",", " ,\t "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', STANDARD),
    "line breaks in text": re.sub(r"(?m)^(n\d+)", r'"\1\n\n""x"", y"', STANDARD),
    "literal quotes": STANDARD.replace("n7,", '7" pipe,').replace("n250,", "it's,"),
    "trailing delimiter": STANDARD.replace("\n", ",\n"),
    "trailing delimiter below the header": HEADER + BODY.replace("\n", ",\n"),
    "write.csv": '"","a","b","c"\n' + re.sub(r"(?m)^n(\d+)", r'"\1"', BODY),
    "write.table": '"a" "b" "c"\n' + re.sub(r"(?m)^n(\d+)", r'"\1"', BODY).replace(",", " "),
    "savetxt": "# a b c\n" + NUMERIC_BODY.replace(",", " "),
    "sparse text column": "a,b,c,note\n" + NUMERIC_BODY.replace("\n", ",\n")[:-1] + "checked\n",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_standard_file(variant, write_text):
    path = write_text(VARIANTS[variant], 2**17 if variant == "sparse text column" else 700)
    moments = sp.accumulate(path, workers=2)
    assert_moments_match(moments, X)
    assert moments.feature_names == ["a", "b", "c"]
    assert_moments_match(sp.accumulate(path, rows=slice(95, 205)), X[95:205])


@pytest.mark.parametrize(
    "text",
    [NUMERIC_BODY, BODY, use_decimal_commas(NUMERIC_BODY), NUMERIC_BODY.replace(",", " ")],
    ids=range(4),
)
def test_no_header(text, write_text):
    moments = sp.accumulate(write_text(text))
    assert_moments_match(moments, X)
    assert moments.feature_names is None


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n" + NUMERIC_BODY,
        ",0,1,2\n" + BODY,
        "country,1990,2000,2020\n" + BODY,
        "a,2,3\n" + NUMERIC_BODY,
    ],
    ids=range(4),
)
def test_numeric_header(text, write_text):
    moments = sp.accumulate(write_text(text))
    assert_moments_match(moments, X)
    assert moments.feature_names == text.partition("\n")[0].split(",")[-3:]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:])),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compression(suffix, compress, write_text):
    path = write_text("", 700).with_name(f"t.tsv.{suffix}")
    path.write_bytes(compress(VARIANTS["tabs"].encode()))
    assert_moments_match(sp.accumulate(path), X)
    assert_moments_match(sp.accumulate(path, rows=slice(200, None)), X[200:])


@pytest.mark.parametrize("missing_value", ["NA", "", " NA ", '""', "n/a", "#N/A", "NaN", "null"])
def test_missing_values(missing_value, write_text):
    path = write_text(
        f"{HEADER}x,{missing_value},{missing_value},{missing_value}\n{BODY}y,1,{missing_value},2\n"
    )
    moments = sp.accumulate(path, missing="drop")
    assert_moments_match(moments, X)
    assert moments.dropped == 2
    with pytest.raises(sp.StreamPCAError, match=r"NaN at row 0, column 1 \('a'\)"):
        sp.accumulate(path)


@pytest.mark.parametrize("value", ["oops", "1.2.3", "12%", '"1,234.5"', "<0.1", "?"])
@pytest.mark.parametrize("row", [0, 250])
def test_invalid_value_error_gives_location(value, row, write_text):
    path = write_text(re.sub(rf"(n{row},.*?,).*?,", rf"\g<1>{value},", "Title\n\n" + STANDARD), 700)
    escaped = re.escape(repr(value.strip('"')))
    pattern = rf"t.csv has {escaped} at row {row} \(line {row + 4}\), column 2 \('b'\)"
    with pytest.raises(sp.StreamPCAError, match=pattern):
        sp.accumulate(path, missing="drop")
    assert_moments_match(sp.accumulate(path, exclude="b"), X[:, [0, 2]])
    assert_moments_match(sp.accumulate(path, rows=np.arange(300) != row), np.delete(X, row, 0))


def test_decimal_after_integer_rows_is_not_rounded(write_text):
    moments = sp.accumulate(write_text("a,flag\n" + "1,TRUE\n" * 5000 + "1.6,false\n", 700))
    assert_moments_match(moments, [[1, 1]] * 5000 + [[1.6, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STANDARD + "n,1,2\n", r"3 fields at row 300 \(line 302\)"),
        (STANDARD + "n,1,2,3,4\n", r"5 fields at row 300 \(line 302\)"),
        (STANDARD + STANDARD, r"'a' at row 300 \(line 302\)"),
        (STANDARD.replace("n250,", '"n250,'), "row 250"),
        (HEADER + "n,1,2\n" + BODY, "line 2 of"),
        (HEADER + ",mm,kg,s\n" + BODY, "line 2 of .* units"),
        (STANDARD + "Total,1,2,3\n", "labeled as a total"),
        ("a,b,c\n" + NUMERIC_BODY.replace(".", ","), "has 3 fields, but the rows below it have 6"),
        ("a;b\n1,234;5\n2,500;6\n", "'1,234' at row 0 .* thousands"),
        ("a;b\n1.234;5\n2.500;6\n", "'1.234' at row 0 .* thousands"),
        (
            use_decimal_commas(STANDARD) + "n;1.5;2;3\n",
            "'1.5' at row 300 .* decimal separator is ','",
        ),
        ("a,b\n$5,1\n$7,2\n", r"'\$5' at row 0"),
        ("x\noops\n1\n2\n3\n", "line 2 of"),
        ("oops,1.5,2.5\n" + NUMERIC_BODY, "whether line 1 .* is a header: it has 'oops'"),
        ("400,410,420\n" + NUMERIC_BODY, "whether line 1 .* is a header"),
        (STANDARD.encode("utf-16"), "not UTF-8"),
        (STANDARD.replace("a,", "größe,", 1).encode("cp1252"), "not UTF-8"),
        (gzip.compress(STANDARD.encode()), "is not text"),
        ("", "no rows"),
        (HEADER, "no rows"),
        ("name,city\nAda,Paris\nBo,Rome\n", "No numeric column .* 'name', 'city'"),
    ],
    ids=lambda value: ascii(value)[-25:],
)
def test_invalid_file_error_gives_cause(text, message, write_text):
    with pytest.raises(sp.StreamPCAError, match=message) as raised:
        sp.accumulate(write_text(text))
    assert "csv_options" in str(raised.value)


def test_total_row_can_be_excluded(write_text):
    assert_moments_match(sp.accumulate(write_text(STANDARD + "Total,1,2,3\n"), rows=slice(-1)), X)


def test_update_from_growing_file(write_text, tmp_path, caplog):
    state = tmp_path / "m.npz"
    for size in 0, 5, 11, 14, 30, 33, 50, 777, 2001, len(STANDARD) - 2:
        result = sp.update(state, write_text(STANDARD[:size], 700))
        if count := max(0, STANDARD[:size].count("\n") - 1):
            assert_moments_match(result, X[:count])
    assert "no line terminator yet" in caplog.text
    os.utime(path := write_text(STANDARD[:-1]), (0, 0))
    assert_moments_match(sp.update(state, path), X)


def test_large_file_has_bounded_memory(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n" + f"{1:.40f},{2:.40f}\n{3:.40f},8\n" * 300_000)
    results = []
    assert measure_peak_bytes(lambda: results.append(sp.accumulate(path, workers=1))) < 15e6
    assert path.stat().st_size > 39e6
    np.testing.assert_allclose(results[0].covariance(), [[1, 3], [3, 9]], rtol=1e-14)


@requires_reference_data
@pytest.mark.parametrize(
    "name", ["usarrests_scaled", "usarrests_princomp", "penguins_scaled", "heptathlon_scaled"]
)
def test_published_results(name):
    case, options = load_reference_results()["pca"][name], {"missing": "drop"}
    if "heptathlon" in name:
        options = {"rows": slice(-1)}
    model = sp.pca(
        REFERENCE_DATA_DIRECTORY / case["file"],
        standardize=case["scale"],
        ddof=case["ddof"],
        columns=case["columns"],
        **options,
    )
    if "sdev" in case:
        np.testing.assert_allclose(
            np.sqrt(model.variances), case["sdev"], rtol=0, atol=case["atol"]
        )
    # The book negates the timed events, which negates their loadings.
    signs = [-1 if column in ("Hurdles", "Run200m", "Run800m") else 1 for column in case["columns"]]
    for actual, expected in zip(model.components * signs, case.get("components", ()), strict=False):
        np.testing.assert_allclose(
            actual * np.sign(actual @ expected), expected, rtol=0, atol=case["atol"]
        )
    assert model.count == {"u": 50, "p": 342, "h": 24}[name[0]]


@requires_reference_data
@pytest.mark.parametrize("name", ["winequality-red.csv", "penguins_raw.csv"])
def test_real_files_agree_with_pandas(name):
    import pandas as pd

    path = REFERENCE_DATA_DIRECTORY / "tables" / name
    frame = pd.read_csv(path, sep=";" if "wine" in name else ",", engine="pyarrow")
    numeric, moments = frame.select_dtypes("number"), sp.accumulate(path, missing="drop")
    assert moments.feature_names == list(numeric)
    assert_moments_match(moments, numeric.dropna().to_numpy())


@pytest.mark.parametrize(
    "text",
    [
        "u,v\n5,6\n7,9\n",
        "u,v\r\n5,6\r\n7,9\r\n",
        "\ufeffu,v\n5,6\n7,9",
        "u,v\n\n5,6\n7,9\n",
        "u,v\n2024-01-01,6\n2024-01-02,9\n",
        'u,v\n"5,5","6,5"\n"7,5","9,5"\n',
        "u,v\n,6\n,9\n",
        "u,v\n1,6\n2020-01-02,9\n2020-01-03,8\n",
        "u,v\n1,6\n1.2.3,9\n1.2.4,8\n",
        "u,v\nx,6\ny,9\n",
        'u,v\n"x\\",y",6\n"z",9\n',
    ],
)
def test_layout_cache_does_not_change_result(text, tmp_path):
    (tmp_path / "a.csv").write_text("u,v\n1,2\n3,5\n")
    (tmp_path / "b.csv").write_bytes(text.encode())
    layout._dialect_cache.clear()
    layout._layout_cache.clear()
    uncached = sp.accumulate(tmp_path / "b.csv")
    sp.accumulate(tmp_path / "a.csv")
    cached = sp.accumulate(tmp_path / "b.csv")
    assert (cached.count, cached.feature_names) == (uncached.count, uncached.feature_names)
    np.testing.assert_array_equal(cached.mean, uncached.mean)
