"""Running sums and sparse indicators give the results of the general computation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streampca as sp
from streampca.backends.cpu.backend import CPU_BACKEND
from streampca.stats.scatter import running_sums
from streampca.stats.scatter.block_reducer import BlockReducer
from streampca.stats.scatter.dense import ScatterKernel
from streampca.stats.scatter.running_sums import RunningSums
from tests.helpers import assert_moments_match, create_rows

offsets = st.sampled_from([0, 1e3, 1e12])


@settings(max_examples=12)
@given(
    st.sampled_from([1, 5, 11]),
    offsets,
    st.lists(st.sampled_from([0, 0, 0.3, 5, 1e6]), min_size=2, max_size=5),
    st.booleans(),
    st.sampled_from("CF"),
)
def test_batches_with_a_moving_mean_are_accurate(feature_count, offset, steps, is_weighted, order):
    row_count, accumulator = 2**17 // feature_count + 1, sp.Accumulator()
    x = create_rows(row_count * len(steps), feature_count, offset=offset)
    x = np.asarray(x + np.repeat(np.cumsum(steps), row_count)[:, None], order=order)
    weights = np.arange(len(x)) % 3 / 2 if is_weighted else None
    for start in range(0, len(x), row_count):
        rows = slice(start, start + row_count)
        accumulator.update(x[rows], weights=None if weights is None else weights[rows])
    assert_moments_match(accumulator.moments, x, weights)


def test_stationary_blocks_share_a_center_until_one_moves():
    sums = RunningSums(ScatterKernel(CPU_BACKEND, False, False, None))
    x = create_rows(5000, 4, offset=1e9)
    assert [sums.add(block, None) for block in np.split(x, 5)] == [[]] * 5
    assert [state.count for state in sums.add(x + 1e3, None) + sums.pop_states()] == [5000, 5000]


def test_outlier_that_the_sample_misses_does_not_cancel_digits():
    x = create_rows(40_000, 4)
    x[20_001::2] += 1e8
    x[20_000 :: (20_000 // 64) | 1] = x[0]
    reducer = BlockReducer(4, block_rows=1000)
    reducer.add(x[:20_000])
    reducer.add(x[20_000:])
    expected = np.cov(x.T, ddof=0) * len(x)
    actual = reducer.get_state().scatter_lower
    np.testing.assert_allclose(np.tril(actual), np.tril(expected), rtol=1e-12)


def test_invalid_batch_leaves_the_running_sums_unchanged():
    x, accumulator = create_rows(80_000, 8), sp.Accumulator()
    accumulator.update(x[:40_000])
    invalid = x[40_000:].copy()
    invalid[-1, 3] = np.inf
    with pytest.raises(sp.StreamPCAError, match="39,?999"):
        accumulator.update(invalid)
    accumulator.update(x[40_000:])
    assert_moments_match(accumulator.moments, x)


def test_8_bit_batches_are_accurate_beyond_one_exact_sum():
    x = np.random.default_rng(0).choice(np.array([254, 255], "u1"), (2**20 + 5, 2))
    accumulator = sp.Accumulator()
    for batch in np.array_split(x, 9):
        accumulator.update(batch)
    accumulator.update(signed := x[:70_000].view("i1"))
    assert_moments_match(accumulator.moments, np.r_[x.astype("f8"), signed])


@settings(max_examples=12)
@given(
    st.sampled_from([3, 37, 64]),
    st.sampled_from([("f8", 0), ("f8", 1e12), ("f4", 1e3), ("f2", 0)]),
    st.sampled_from([1e-4, 0.01, 0.1]),
    st.booleans(),
    st.sampled_from("CF"),
)
def test_sparse_indicators_are_accurate(feature_count, values, fraction, is_weighted, order):
    rng, (dtype, offset) = np.random.default_rng(0), values
    x = rng.standard_normal((3 * (2**17 // feature_count + 3), feature_count)) + offset
    x[len(x) // 3 * 2 :] += 3
    x[:, 1] = offset + 0.1
    x = np.where(rng.random(x.shape) < fraction, np.nan, x).astype(dtype, order=order)
    weights = rng.integers(0, 4, len(x)) / 3 if is_weighted else np.ones(len(x))

    def accumulate_thirds():
        accumulator = sp.Accumulator(missing="mean")
        for rows, row_weights in zip(np.split(x, 3), np.split(weights, 3), strict=True):
            accumulator.update(rows, weights=row_weights if is_weighted else None)
        return accumulator.moments

    results, compute = [], running_sums.add_indicator_sums
    with pytest.MonkeyPatch.context() as patch:
        name = "add_indicator_sums"
        patch.setattr(running_sums, name, lambda *a: results.append(compute(*a)) or results[-1])
        actual = accumulate_thirds()
    assert [sums.row_count * 3 // len(x) for sums in results] == [1, 2, 1]
    assert not actual.covariance()[1].any()
    values = x.astype(np.longdouble) - offset
    mean = np.nansum(values.T * weights, axis=1) / (~np.isnan(values).T * weights).sum(axis=1)
    centered = np.nan_to_num(values - mean)[:, :4]
    expected = (centered.T * weights) @ centered / weights.sum()
    np.testing.assert_allclose(actual.covariance()[:4, :4], expected, rtol=0, atol=1e-14)
    np.testing.assert_allclose(actual.mean, mean + offset, rtol=1e-15, atol=1e-15)
