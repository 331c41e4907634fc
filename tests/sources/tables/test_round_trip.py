"""Generated frames give the same statistics in memory, through `to_csv` and `to_parquet`."""

import csv

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from tests.helpers import assert_moments_match

TEXTS = [
    *("'t Zand", "Sant'", "it's", '"', '5" nail', '"quoted"', "a,b", "a;b", "a|b", "a\tb"),
    *("two\nlines", "two\r\nlines", "#1", "# note", "back\\slash\\", 'a\\"b', " padded ", "größe"),
    *("x, y\\", "Paris"),
]
NAMES = ["mass", "depth (mm)", "a,b", "it's", 'size "x"', "größe", "x;y", "count", "2020 rate"]


def create_numeric_column(rng, row_count):
    values = rng.standard_normal(row_count)
    match rng.integers(6):
        case 0:
            return pd.Series(rng.integers(-50, 5000, row_count))
        case 1:
            return pd.Series(values > 0)
        case 2:
            return pd.Series(rng.integers(0, 9, row_count), dtype="Int64").mask(values > 1.8)
        case 3:
            return pd.Series(values.round(2)).mask(values > 1.8)
    return pd.Series(values * 10.0 ** rng.integers(-8, 9))


def create_frame(rng):
    """A frame, and the names of its measurements in column order."""
    row_count = rng.choice([8, 40, 250])
    names = rng.choice(NAMES, rng.integers(1, 6), replace=False).tolist()
    columns = {name: create_numeric_column(rng, row_count) for name in names}
    others = {
        "id": rng.permutation(row_count),
        "town": rng.choice(rng.choice(TEXTS, 4), row_count),
        "note": rng.choice([*rng.choice(TEXTS, 2), *["plain"] * 20], row_count),
        "day": pd.date_range("2024-01-01", periods=row_count, freq="7h"),
    }
    columns |= {name: values for name, values in others.items() if rng.random() < 0.5}
    frame = pd.DataFrame(columns).sample(frac=1, axis=1, random_state=rng)
    return frame, [name for name in frame if name in names]


def check_round_trip(seed, directory):
    rng = np.random.default_rng(seed)
    frame, names = create_frame(rng)
    delimiter, has_index = str(rng.choice([*",,,;\t|"])), rng.random() < 0.3
    frame.to_csv(
        directory / "t.csv",
        sep=delimiter,
        decimal="," if delimiter == ";" and rng.random() < 0.5 else ".",
        index=has_index,
        quoting=rng.choice([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]).item(),
        lineterminator=str(rng.choice(["\n", "\r\n"])),
        na_rep=str(rng.choice(["", "NA"])),
    )
    frame.to_parquet(directory / "t.parquet", index=has_index, row_group_size=100)
    expected = frame[names].dropna().to_numpy(float)
    for source in frame, directory / "t.parquet", directory / "t.csv":
        moments = sp.accumulate(source, missing="drop")
        assert moments.feature_names == names
        assert moments.dropped == len(frame) - len(expected)
        assert_moments_match(moments, expected)


@pytest.mark.parametrize("seed", range(20))
def test_files_match_frame(seed, tmp_path):
    check_round_trip(seed, tmp_path)
