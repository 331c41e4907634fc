"""Published results, and stores made by other writers."""

import numpy as np
import pandas as pd
import pytest
import zarr

import streampca as sp
from tests.helpers import (
    REFERENCE_DATA_DIRECTORY,
    assert_moments_match,
    load_reference_results,
    requires_reference_data,
)

pytestmark = requires_reference_data
# The significant digits that remain after the decimals are parsed as float64.
MAX_DIGITS = {"NumAcc3": 9.4, "NumAcc4": 8.2, "Mavro": 13.0, "Michelso": 13.7}
NIST_DATASETS = "NumAcc1 NumAcc2 NumAcc3 NumAcc4 Mavro Michelso PiDigits Lew Lottery"


@pytest.mark.parametrize("name", NIST_DATASETS.split())
@pytest.mark.parametrize("batch_rows", [1, 7, 10_000])
def test_nist_certified_values(name, batch_rows):
    certified = load_reference_results()["nist_univariate"][name]
    x = np.loadtxt(
        REFERENCE_DATA_DIRECTORY / "nist" / f"{name}.dat", skiprows=certified["skiprows"]
    )[:, None]
    moments = sp.merge(sp.accumulate(x[i : i + batch_rows]) for i in range(0, len(x), batch_rows))
    assert moments.count == certified["n"]
    assert moments.mean[0] == pytest.approx(certified["mean"], rel=2e-15, abs=0)
    tolerance = 10 ** -MAX_DIGITS.get(name, 14.5)
    assert moments.variance(1)[0] ** 0.5 == pytest.approx(certified["std"], rel=tolerance, abs=0)


@pytest.mark.parametrize("name", ["usarrests_scaled", "usarrests_princomp", "penguins_scaled"])
def test_published_components(name):
    published = load_reference_results()["pca"][name]
    model = sp.pca(
        pd.read_csv(REFERENCE_DATA_DIRECTORY / published["file"]),
        columns=published["columns"],
        standardize=published["scale"],
        ddof=published["ddof"],
        missing="drop",
    )
    if "sdev" in published:
        np.testing.assert_allclose(model.variances**0.5, published["sdev"], 0, published["atol"])
    for actual, expected in zip(model.components, published.get("components", []), strict=False):
        np.testing.assert_allclose(
            actual * np.sign(actual @ expected), expected, 0, published["atol"]
        )


def test_published_nci60():
    published = load_reference_results()["pca"]["nci60_scaled"]
    model = sp.pca(REFERENCE_DATA_DIRECTORY / published["file"], 8, standardize=True, ddof=1)
    np.testing.assert_allclose(model.variances**0.5, published["sdev"], 0, published["atol"])


RANGE_10X10 = np.arange(100).reshape(10, 10)
RUST_CODECS = "none none_transpose blosc blosc_transpose gzip zstd bz2"
STORES = {f"zarrs_rust/array_{codec}.zarr": RANGE_10X10 for codec in RUST_CODECS.split()}
STORES |= {f"zarr_python_v2/array_{codec}_F.zarr": RANGE_10X10 for codec in ("none", "blosc")}
STORES["zarrs_rust/sharded_array_write_read.zarr"] = np.arange(64).reshape(8, 8)
for index_location in "start", "end":
    STORES[f"zarr_java_testdata/shard_index_{index_location}.zarr"] = np.arange(4096).reshape(
        16, 256
    )


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not")
@pytest.mark.parametrize("name", STORES)
def test_stores_with_known_contents(name):
    assert_moments_match(sp.accumulate(REFERENCE_DATA_DIRECTORY / "zarr" / name), STORES[name])


@pytest.mark.parametrize(
    "name",
    [
        "zarr/zarr_implementations/astronaut_blosc_lz4.zarr",
        "zarr/rarr_testdata/compression_lzma.zarr",
        "zarr/rarr_testdata/column-first_float64.zarr",
        "zarr/rarr_testdata/column-first_int64.zarr",
        "singlecell/10x-10k-subset.zarr/X",
    ],
)
def test_stores_match_zarr_python(name):
    x = zarr.open_array(REFERENCE_DATA_DIRECTORY / name, mode="r")[...]
    x = x.reshape(len(x), -1)
    columns = slice(None, None, x.shape[1] // 40 + 1)
    assert_moments_match(
        sp.accumulate(REFERENCE_DATA_DIRECTORY / name, absent="fill").select(columns), x[:, columns]
    )


@pytest.mark.parametrize(
    ("name", "absent", "message"),
    [
        ("zarrs_rust/array_pcodec.zarr", "error", "pcodec.*install"),
        ("zarrs_rust/array_write_read.zarr", "error", "NaN at row 0, column 0"),
        ("rarr_testdata/column-first_int64.zarr", "error", "not stored"),
        ("rarr_testdata/column-first_float16.zarr", "fill", "(NaN|infinity) at row"),
        ("rarr_testdata/fill-values_double-inf.zarr", "fill", "infinity at row"),
    ],
)
@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not")
def test_invalid_stores_are_rejected(name, absent, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(REFERENCE_DATA_DIRECTORY / "zarr" / name, absent=absent)
