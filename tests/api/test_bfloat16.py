"""bfloat16 host arrays give the results of the same values in float32."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from ml_dtypes import bfloat16

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, measure_peak_bytes

ROWS = create_rows(600, 6, offset=3).astype(bfloat16)
MODEL = sp.pca(ROWS.astype(np.float32), 3)
CONTAINERS = {
    "array": np.asarray,
    "fortran": np.asfortranarray,
    "masked": np.ma.masked_array,
    "dask": lambda rows: da.from_array(rows, chunks=(250, 4)),
    "stream": lambda rows: iter(np.split(rows, 3)),
    "xarray": xr.DataArray,
}
for_each_container = pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)


def replace_value(value, rows=ROWS):
    rows = rows.copy()
    rows[407, 2] = value
    return rows


def assert_close(actual, expected, tolerance=1e-11):
    np.testing.assert_allclose(np.asarray(actual), expected, tolerance, tolerance, strict=True)


@for_each_container
def test_fit_transform_and_monitor(wrap):
    expected = ROWS.astype(np.float32)
    assert_moments_match(sp.accumulate(wrap(ROWS)), expected)
    assert_close(MODEL.transform(wrap(ROWS)), MODEL.transform(expected), 1e-6)
    assert_close(MODEL.monitor(wrap(ROWS)), MODEL.monitor(expected), 1e-6)
    assert 407 in [outlier.row for outlier in MODEL.odd_rows(wrap(replace_value(1e3))).rows]


@pytest.mark.parametrize("solver", ["scatter", "gram", "krylov"])
@pytest.mark.parametrize("missing", ["error", "mean"])
def test_solvers(solver, missing):
    rows = replace_value(np.nan if missing == "mean" else 1)
    expected = sp.pca(rows.astype(np.float32), 2, missing=missing)
    assert_close(sp.pca(rows, 2, solver=solver, missing=missing).variances, expected.variances)


@for_each_container
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_invalid_value_has_the_error_of_float32(wrap, value):
    rows = replace_value(value)
    missing = "error" if np.isnan(value) else "mean"
    for function in (
        lambda x: sp.accumulate(wrap(x), missing=missing),
        lambda x: sp.Accumulator(missing=missing).update(x),
        lambda x: sp.StreamingPCA(2).fit(wrap(x)),
        lambda x: np.asarray(MODEL.transform(wrap(x))),
        lambda x: MODEL.odd_rows(wrap(x)),
    ):
        messages = []
        for values in rows, rows.astype(np.float32):
            with pytest.raises(sp.StreamPCAError, match="column 2") as error:
                function(values)
            messages.append(str(error.value).partition("\n")[0])
        assert messages[0] == messages[1]


@pytest.mark.parametrize("missing", ["drop", "drop_columns", "mean"])
@pytest.mark.parametrize("repeats", [1, 100])
def test_missing_values(missing, repeats):
    rows = np.tile(replace_value(np.nan), (repeats, 1))
    rows[:, 5] = np.nan
    for accumulate in (
        lambda x: sp.Accumulator(missing=missing).update(x[:7, :5]).update(x[7:, :5]).moments,
        lambda x: sp.accumulate(da.from_array(x, chunks=(250 * repeats, 4)), missing=missing),
        lambda x: sp.accumulate(x, missing=missing),
    ):
        moments, expected = accumulate(rows), accumulate(rows.astype(np.float32))
        assert moments.count == expected.count
        assert_close(moments.covariance(), expected.covariance())
    model = sp.pca(expected, 2)
    assert_close(model.transform(rows), model.transform(rows.astype(np.float32)), 1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"window": 500}, {"half_life": 50}, {"preprocess": "l2"}], ids=str
)
def test_accumulator_is_saved(tmp_path, options):
    covariances = []
    for rows in ROWS, ROWS.astype(np.float32):
        accumulator = sp.Accumulator(**options).update(rows[0]).update(rows[1:9].astype("f2"))
        sp.save(accumulator.update(rows, weights=abs(rows[:, 0])).moments, tmp_path / "state.npz")
        covariances.append(sp.load(tmp_path / "state.npz").covariance())
    assert_close(*covariances)


def test_estimator():
    expected = sp.StreamingPCA(3, whiten=True).fit_transform(ROWS.astype(np.float32))
    for rows in ROWS, ROWS.reshape(-1, 2, 3):
        assert_close(sp.StreamingPCA(3, whiten=True).fit_transform(rows), expected, 1e-6)
    estimator = sp.StreamingPCA(3, whiten=True).partial_fit(ROWS[:100]).partial_fit(ROWS[100:])
    assert_close(estimator.transform(ROWS), expected, 1e-6)
    assert_close(estimator.score_samples(ROWS), estimator.score_samples(ROWS.astype("f4")), 1e-6)
    scores = expected.astype(bfloat16)
    expected_rows = estimator.inverse_transform(scores.astype(np.float32))
    assert_close(estimator.inverse_transform(scores), expected_rows)


@pytest.mark.parametrize(
    "wrap", [*CONTAINERS.values(), sp.Accumulator().update], ids=[*CONTAINERS, "accumulator"]
)
def test_whitening_maps_bfloat16_rounding_to_zero(wrap):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(600, 3)) @ rng.normal(size=(3, 6))).astype(bfloat16)
    scores = sp.pca(wrap(rows), 5, whiten=True).transform(rows)
    # In float32 the same rounding errors are data.
    expected = sp.pca(rows.astype(np.float32), 5, whiten=True).transform(rows)
    assert_close(scores[:, :3], expected[:, :3], 1e-6)
    assert expected[:, 3:].any()
    assert not scores[:, 3:].any()


def test_array_is_not_copied():
    rows = np.tile(create_rows(2**10, 64, offset=0).astype(bfloat16), (2**9, 1))
    model = sp.pca(rows[: 2**14], 1)
    for function in (
        lambda: sp.accumulate(rows, workers=1),
        lambda: sp.Accumulator().update(rows),
        lambda: sp.StreamingPCA(1, workers=1).fit(rows.reshape(-1, 8, 8)),
        lambda: model.transform(rows, workers=1),
    ):
        assert measure_peak_bytes(function) < 0.75 * rows.nbytes
