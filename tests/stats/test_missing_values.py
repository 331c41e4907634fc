"""Every missing-value policy matches a direct computation, however the rows are partitioned."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca as sp
from streampca.api.fitting import prepare_job
from streampca.execution.tasks.moments import compute_moments
from tests.helpers import assert_moments_match, compute_reference_moments, create_rows, write_zarr

POLICIES = ["drop", "drop_columns", "mean"]


def create_incomplete_rows(n=300, offset=1e9, seed=0):
    """Column 1 is missing in every row, 2 in random rows, and 4 in the first third."""
    x = create_rows(n, offset=offset, seed=seed)
    x[:, 1] = x[: n // 3, 4] = np.nan
    x[np.random.default_rng(seed).random(n) < 0.2, 2] = np.nan
    return x


def apply_policy_directly(x, missing, weights=None):
    """Return the used columns, an origin, the values about it in longdouble, and their weights."""
    weights = np.ones(len(x)) if weights is None else weights
    nan = np.isnan(x)
    used = ~(nan.any(axis=0) if missing == "drop_columns" else nan.all(axis=0))
    kept = ~nan[:, used].any(axis=1) if missing == "drop" else np.ones(len(x), bool)
    values = x[kept][:, used].astype(np.longdouble)
    origin = np.nanmax(values, axis=0)
    values -= origin
    observed_weights = ~np.isnan(values) * weights[kept, None]
    means = (np.nan_to_num(values) * observed_weights).sum(axis=0) / observed_weights.sum(axis=0)
    return used, origin, np.where(np.isnan(values), means, values), weights[kept]


def assert_moments_follow_policy(moments, x, missing, weights=None):
    used, origin, values, weights = apply_policy_directly(x, missing, weights)
    mean, covariance = compute_reference_moments(values, weights)
    std = np.sqrt(covariance.diagonal())
    assert moments.masked.tolist() == (~used).tolist()
    assert moments.count == len(values)
    assert np.isnan(moments.mean[~used]).all()
    np.testing.assert_allclose(
        moments.mean[used], (origin + mean).astype("f8"), rtol=4e-16, atol=1e-14
    )
    if moments.scatter_state.is_diagonal:
        np.testing.assert_allclose(moments.variance()[used], (std**2).astype("f8"), rtol=1e-14)
        return
    assert np.isnan(moments.covariance()[~used]).all()
    error = moments.covariance()[np.ix_(used, used)] - covariance
    assert (np.abs(error) <= 1e-14 * np.outer(std, std)).all()


@pytest.mark.parametrize("missing", POLICIES)
@given(st.lists(st.integers(1, 299), unique=True, max_size=8), st.booleans(), st.randoms())
def test_policy_is_independent_of_partitions_and_merge_order(missing, boundaries, weighted, random):
    x, weights = create_incomplete_rows(), np.linspace(0.1, 3, 300) if weighted else np.ones(300)
    parts = [
        sp.Accumulator(missing=missing, mask=True)
        .update(rows, part_weights if weighted else None)
        .moments
        for rows, part_weights in zip(
            np.split(x, sorted(boundaries)), np.split(weights, sorted(boundaries)), strict=True
        )
    ]
    random.shuffle(parts)
    total = sum(parts)
    assert_moments_follow_policy(total, x, missing, weights)
    assert total.count + total.dropped == 300


@pytest.mark.parametrize("missing", POLICIES)
@pytest.mark.parametrize("chunk_rows", [1, 7, 100, 300])
@pytest.mark.parametrize("diagonal", [False, True])
def test_policy_is_independent_of_chunk_size(tmp_path, missing, chunk_rows, diagonal):
    x = create_incomplete_rows()
    path = write_zarr(tmp_path / "x.zarr", x, (chunk_rows, 6))
    job, options = prepare_job(path, {"missing": missing, "workers": 3})
    moments = compute_moments(job, options, None, diagonal=diagonal)
    assert_moments_follow_policy(moments, x, missing)
    assert moments.count + moments.dropped == 300


@pytest.mark.parametrize("missing", POLICIES)
@pytest.mark.parametrize("options", [{}, {"window": 150}, {"half_life": 40}])
def test_policy_survives_saving_between_single_row_updates(tmp_path, missing, options):
    x = create_incomplete_rows()
    accumulator = sp.Accumulator(missing=missing, mask=True, **options)
    for index, row in enumerate(x):
        accumulator.update(row)
        if index % 70 == 0:
            sp.save(accumulator, tmp_path / "a.npz")
            accumulator = sp.load(tmp_path / "a.npz")
    if missing == "drop":
        x = x[~np.isnan(x[:, [2, 4]]).any(axis=1)]
    weights = 0.5 ** (np.arange(len(x))[::-1] / 40) if "half_life" in options else None
    assert_moments_follow_policy(
        accumulator.moments, x[-options.get("window", 0) :], missing, weights
    )


@pytest.mark.parametrize("chunk_rows", [1, 50, 300])
def test_entirely_missing_columns_are_masked_by_default(tmp_path, chunk_rows):
    x = create_rows(300, offset=1e9)
    x[:, [1, 4]] = np.nan
    model = sp.pca(write_zarr(tmp_path / "x.zarr", x, (chunk_rows, 6)), standardize=True, workers=2)
    unmasked, expected = ~model.masked, sp.pca(x[:, [0, 2, 3, 5]], standardize=True)
    assert np.flatnonzero(model.masked).tolist() == [1, 4]
    assert np.isnan(model.components[:, [1, 4]]).all()
    np.testing.assert_allclose(model.components[:, unmasked], expected.components, atol=1e-12)
    scores = model.transform(x)
    np.testing.assert_allclose(scores, expected.transform(x[:, unmasked]), atol=1e-12)
    np.testing.assert_allclose(model.inverse_transform(scores), x, rtol=1e-15)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("rows", "first"), [(slice(200), 0), (slice(100, 300), 100), (slice(7, 8), 7)]
)
def test_a_column_that_is_only_partly_missing_is_an_error(tmp_path, workers, rows, first):
    x = create_rows(300)
    x[:, 1] = x[rows, 4] = np.nan
    message = f'x.zarr has NaN at row {first}, column 4.*"drop".*"drop_columns".*"mean"'
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(write_zarr(tmp_path / "x.zarr", x, (50, 6)), workers=workers, exclude=[0])


def test_merging_states_with_different_masks_is_an_error():
    x = create_rows(20)
    with pytest.raises(sp.StreamPCAError, match="NaN at row 0, column 2"):
        sp.accumulate(x) + sp.accumulate(np.where(np.arange(6) == 2, np.nan, x))


def test_an_accumulator_masks_only_on_request():
    with pytest.raises(sp.StreamPCAError, match="NaN at row 0, column 1"):
        sp.Accumulator().update([1, np.nan])
    accumulator = sp.Accumulator(mask=True).update([[1, np.nan], [3, np.nan]])
    with pytest.raises(sp.StreamPCAError, match="NaN"):
        accumulator.update([5, 5])
    np.testing.assert_equal(accumulator.moments.mean, [2, np.nan])


@pytest.mark.parametrize("missing", POLICIES)
def test_transform_returns_one_row_for_each_input_row(missing):
    x = create_incomplete_rows(offset=1e3)
    model = sp.pca(x, 2, missing=missing)
    used, origin, values, _ = apply_policy_directly(x, missing)
    values = (values + origin).astype("f8")
    scores = model.transform(x)
    kept = ~np.isnan(scores).any(axis=1)
    assert len(scores) == 300
    assert kept.tolist() == (~np.isnan(x[:, used]).any(axis=1) | (missing == "mean")).tolist()
    np.testing.assert_allclose(scores[kept], sp.pca(values, 2).transform(values), atol=1e-10)


@pytest.mark.parametrize("missing", POLICIES)
def test_update_may_switch_from_the_error_policy(tmp_path, disable_settle_delay, missing):
    x = create_incomplete_rows()[::-1]
    x[:50, 2] = x[:50, 3]
    (directory := tmp_path / "data").mkdir()
    np.save(directory / "0.npy", x[:50])
    sp.update(tmp_path / "m.npz", directory)
    np.save(directory / "1.npy", x[50:])
    assert_moments_follow_policy(
        sp.update(tmp_path / "m.npz", directory, missing=missing).moments, x, missing
    )


def test_imputed_moments_can_be_selected_and_merged():
    x, columns = create_incomplete_rows(), [4, 0, 2]
    parts = (sp.accumulate(part, missing="mean").select(columns) for part in (x[:150], x[150:]))
    assert_moments_follow_policy(sum(parts), x[:, columns], "mean")


def test_an_imputed_constant_stays_constant():
    x = np.c_[np.where(np.arange(999) % 3, 1.81, np.nan), np.arange(999.0)]
    moments = sum(sp.accumulate(part, missing="mean") for part in np.split(x, [1, 2, 500]))
    assert moments.variance()[0] == 0
    assert moments.mean[0] == 1.81


@pytest.mark.parametrize("missing", POLICIES)
def test_infinity_is_never_a_missing_value(missing):
    x = create_incomplete_rows()
    x[200, 2], x[200, 3] = np.inf, np.nan
    with pytest.raises(sp.StreamPCAError, match="infinity at row 200, column 2"):
        sp.accumulate(x, missing=missing)


def test_masked_values_of_a_numpy_array_are_missing_values():
    x = np.ma.masked_equal([[1, -99, 2], [3, -99, 8]], -99)
    assert_moments_match(sp.accumulate(x).select([0, 2]), x.data[:, [0, 2]])
