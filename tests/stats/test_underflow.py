"""A column whose squares leave the range of float64 is refused, never reported as constant."""

import numpy as np
import pytest
import scipy.sparse

import streampca as sp

ROWS = np.random.default_rng(0).normal(size=(40, 3)) @ np.triu(np.ones((3, 3)))
ZERO_MEAN_ROWS = np.array([[-1.0, 2, 1], [0, -3, 0], [0, 0, -2], [1, 1, 1]])


def accumulate_rows(rows, **options):
    accumulator = sp.Accumulator(**options)
    for row in rows:
        accumulator.update(row)
    return accumulator.moments


ROUTES = {
    "array": sp.accumulate,
    "planned": lambda rows: sp.accumulate(rows, workers=1),
    "sparse": lambda rows: sp.accumulate(scipy.sparse.csr_array(rows)),
    "single": lambda rows: sp.accumulate(rows, precision="single"),
    "weighted": lambda rows: sp.accumulate(rows, weights=np.full(len(rows), 2)),
    "merged": lambda rows: sum(sp.accumulate(row[np.newaxis]) for row in rows),
    "window": lambda rows: accumulate_rows(rows, window=50),
    "decay": lambda rows: accumulate_rows(rows, half_life=50),
}
RESULTS = [
    sp.Moments.covariance,
    sp.Moments.correlation,
    sp.Moments.variance,
    sp.Moments.precision,
    sp.Moments.whitening_matrix,
    lambda moments: moments.scatter,
    lambda moments: moments.regress(1),
    lambda moments: sp.pca(moments, standardize=True),
    lambda moments: sp.frechet_distance(moments, moments),
]


@pytest.mark.parametrize("route", ROUTES)
def test_underflow_is_refused_by_every_result(route):
    for rows in ROWS, ZERO_MEAN_ROWS:
        for scale in 1e-170, 1e-158, [1e-170, 1, 1]:
            moments = ROUTES[route](rows * scale)
            for compute_result in RESULTS:
                with pytest.raises(sp.StreamPCAError, match="column 0 .* underflow"):
                    compute_result(moments)


@pytest.mark.parametrize("route", ROUTES)
def test_overflow_is_refused(route):
    with pytest.raises(sp.StreamPCAError, match="overflow"):
        ROUTES[route](ROWS * [1e170, 1, 1]).correlation()


@pytest.mark.parametrize("solver", ["scatter", "gram", "krylov"])
def test_solvers_are_accurate_or_refuse(solver):
    for standardize in False, True:
        options = {"solver": solver, "standardize": standardize, "whiten": True}
        expected = sp.pca(ROWS, 2, **options).transform(ROWS)
        for scale in 1e-140, 1e138:
            scores = sp.pca(ROWS * scale, 2, **options).transform(ROWS * scale)
            np.testing.assert_allclose(scores, expected, atol=1e-10)
        for rows in ROWS * 1e-170, ZERO_MEAN_ROWS * 1e-170, ROWS * 1e170:
            with pytest.raises(sp.StreamPCAError, match="underflow|overflow"):
                sp.pca(rows, 2, **options)


def test_results_are_accurate_across_the_whole_range():
    scale = np.array([1e-140, 1e138, 1])
    moments, expected = sp.accumulate(ROWS * scale), sp.accumulate(ROWS)
    np.testing.assert_allclose(moments.correlation(), np.corrcoef(ROWS.T), rtol=1e-13)
    np.testing.assert_allclose(moments.precision() * np.outer(scale, scale), expected.precision())
    for name in "coefficients", "standard_errors":
        actual = getattr(moments.regress(1), name) * scale[[0, 2]] / scale[1]
        np.testing.assert_allclose(actual, getattr(expected.regress(1), name))


def test_tiny_values_beside_ordinary_ones_are_accepted():
    rows = np.r_[ROWS * 1e-170, ROWS]
    moments = sp.accumulate(rows[:40]) + sp.accumulate(rows[40:])
    np.testing.assert_allclose(moments.correlation(), np.corrcoef(rows.T))
    assert sp.accumulate(ROWS * [1e-170, 1, 1]).select([1, 2]).variance().all()


def test_decay_towards_zero_is_not_underflow():
    accumulator = sp.Accumulator(half_life=1).update(ROWS * 1000)
    for _ in range(300):
        variance = accumulator.update(ROWS[:4] * [0, 1, 1]).moments.variance()
    assert variance[0] < 1e-300 < variance[1]


def test_tiny_weights_are_refused():
    with pytest.raises(sp.StreamPCAError, match="underflow.*weights"):
        sp.accumulate(ROWS * 1e-70, weights=np.full(40, 1e-200)).correlation()
    with pytest.raises(sp.StreamPCAError, match="underflow.*feature_weights"):
        sp.pca(ROWS, feature_weights=[1e-170] * 3)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_l2_normalizes_tiny_rows(convert):
    rows = ROWS * np.where(np.arange(40) % 2, 1e-170, 1)[:, np.newaxis]
    actual, expected = (sp.accumulate(x, preprocess="l2") for x in (convert(rows), ROWS))
    np.testing.assert_allclose(actual.covariance(), expected.covariance())
