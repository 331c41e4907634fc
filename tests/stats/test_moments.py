"""`Moments`: its statistics, the merge laws, and column selection."""

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streampca as sp
from tests.helpers import assert_moments_match, create_rows

offsets = st.sampled_from([0, 1e3, 1e9, -1e12])


@st.composite
def draw_partitioned_rows(draw, partition_count):
    """Draw rows, their weights or None, and the states of ``partition_count`` partitions."""
    n, p = draw(st.integers(1, 60)), draw(st.integers(1, 5))
    x = create_rows(n, p, draw(offsets), draw(st.integers(0, 99)))
    weights = np.random.default_rng(n).integers(0, 4, n) / 2 if draw(st.booleans()) else None
    if weights is not None:
        weights[0] = 1
    boundaries = sorted(
        draw(
            st.lists(st.integers(0, n), min_size=partition_count - 1, max_size=partition_count - 1)
        )
    )
    partitions = np.split(np.arange(n), boundaries)
    states = [
        sp.Accumulator()
        .update(x[partition], None if weights is None else weights[partition])
        .moments
        for partition in partitions
    ]
    return x, weights, states


def test_covariance_matches_the_centering_matrix_formula():
    x = create_rows(80, 5, offset=2)
    n = len(x)
    centering = np.eye(n) - np.ones((n, n)) / n
    moments = sp.accumulate(x)
    np.testing.assert_allclose(moments.scatter, x.T @ centering @ x, rtol=0, atol=1e-11)
    np.testing.assert_allclose(moments.covariance(), x.T @ centering @ x / n, rtol=0, atol=1e-13)
    np.testing.assert_allclose(moments.mean, x.T @ np.ones(n) / n, rtol=1e-14)
    np.testing.assert_allclose(moments.variance(ddof=1), x.var(axis=0, ddof=1), rtol=1e-14)
    np.testing.assert_allclose(moments.correlation(), np.corrcoef(x.T), rtol=0, atol=1e-14)
    assert type(moments.count) is int


@given(draw_partitioned_rows(3))
def test_merge_is_associative_and_commutative(case):
    x, weights, (a, b, c) = case
    for total in ((a + b) + c, a + (b + c), c + b + a, sum([b, a, c]), sp.merge([a, b, c])):
        assert_moments_match(total, x, weights)


@given(draw_partitioned_rows(1))
def test_the_empty_state_is_the_identity(case):
    _, _, (state,) = case
    for total in (state + sp.Moments(), sp.Accumulator().moments + state):
        assert total.count == state.count
        np.testing.assert_array_equal(total.scatter, state.scatter)
        np.testing.assert_array_equal(total.mean, state.mean)


def test_merging_many_states_does_not_drift():
    x = create_rows(3000, 3, offset=1e12)
    assert_moments_match(sp.merge(sp.accumulate(x[i : i + 1]) for i in range(len(x))), x)


def test_moments_are_immutable():
    a, b = sp.accumulate(create_rows(seed=1)), sp.accumulate(create_rows(seed=2))
    before = a.covariance()
    for array in (a.mean, a.scatter):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    a.covariance()[:] = 0
    _ = a + b, b + a, sp.pca(a, standardize=True, center=False)
    sp.Accumulator.from_moments(a).update(create_rows(20000)).update(create_rows(5)).moments  # noqa: B018
    np.testing.assert_array_equal(a.covariance(), before)


def test_a_weight_counts_as_repeats():
    x, repeats = create_rows(50), np.random.default_rng(0).integers(0, 5, 50)
    weighted, repeated = sp.accumulate(x, weights=repeats), sp.accumulate(x.repeat(repeats, axis=0))
    assert (weighted.count, weighted.weight) == (50, repeated.count)
    np.testing.assert_allclose(weighted.covariance(1), repeated.covariance(1), rtol=0, atol=1e-13)


def test_select_takes_positions_names_and_masks():
    x = create_rows(feature_count=4)
    moments = sp.accumulate(pd.DataFrame(x, columns=list("abcd")))
    for columns, positions in ([3, 0], [3, 0]), (["c", "a"], [2, 0]), ([True, False] * 2, [0, 2]):
        assert_moments_match(moments.select(columns), x[:, positions])
    assert moments.select(["c", "a"]).feature_names == ["c", "a"]


def test_named_columns_are_aligned_and_other_names_are_rejected():
    frame = pd.DataFrame(create_rows(feature_count=3), columns=list("abc"))
    first = sp.accumulate(frame[:200])
    assert_moments_match(first + sp.accumulate(frame[200:][["c", "a", "b"]]), frame.to_numpy())
    with pytest.raises(sp.StreamPCAError, match="lacks the column 'c'"):
        first + sp.accumulate(frame.rename(columns={"c": "z"}))


def test_positions_in_another_order_are_aligned():
    x = create_rows()
    total = sp.accumulate(x[:99], columns=[4, 0, 2]) + sp.accumulate(x[99:], columns=[2, 4, 0])
    assert_moments_match(total, x[:, [4, 0, 2]])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"columns": [0, 1]}, "6 features and the other 2"),
        ({"columns": [0, 1]}, {"columns": [2, 3]}, "columns 0, 1 and the other 2, 3"),
        ({}, {"precision": "single"}, "precision"),
        ({}, {"missing": "drop"}, "missing"),
        ({"absent": "fill"}, {"absent": "skip"}, "absent"),
    ],
)
def test_incompatible_states_do_not_merge(first, second, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(create_rows(), **first) + sp.accumulate(create_rows(), **second)


def test_undefined_statistics_are_errors():
    with pytest.raises(sp.StreamPCAError, match="no rows"):
        sp.Moments().covariance()
    with pytest.raises(sp.StreamPCAError, match="1 sample"):
        sp.accumulate([[1.0, 2.0]]).variance(ddof=1)
    with pytest.raises(sp.StreamPCAError, match="weight is zero"):
        sp.accumulate([[1.0], [2.0]], weights=[0, 0]).covariance()
    with pytest.raises(sp.StreamPCAError, match="ddof"):
        sp.accumulate(create_rows()).covariance(ddof=-1)


def test_moments_are_picklable_and_report_their_size():
    x = create_rows(feature_count=40)
    moments = sp.accumulate(x)
    assert_moments_match(pickle.loads(pickle.dumps(moments)), x)
    assert sys.getsizeof(moments) > 8 * 40 * 40
