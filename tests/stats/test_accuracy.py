"""The stated error bounds, against references in extended precision."""

from decimal import Decimal, localcontext

import numpy as np
import pytest

import streampca as sp
from tests.helpers import assert_moments_match, create_rows, measure_covariance_error

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).eps > 1e-18, reason="the oracle needs extended precision"
)


def accumulate_in_batches(x, batch_size, weights=None, **settings):
    accumulator = sp.Accumulator(**settings)
    for start in range(0, len(x), batch_size):
        rows = slice(start, start + batch_size)
        accumulator.update(x[rows], None if weights is None else weights[rows])
    return accumulator.moments


@pytest.mark.parametrize("offset", [0, 1e6, 1e9, 1e12])
@pytest.mark.parametrize("batch_size", [1, 7, 1000, 10**6])
@pytest.mark.parametrize(("precision", "bound"), [("double", 1e-14), ("single", 3e-5)])
def test_error_bound_holds_for_any_offset_and_batch_size(offset, batch_size, precision, bound):
    x = create_rows(20_000, 5, offset)
    assert_moments_match(
        accumulate_in_batches(x, batch_size, precision=precision), x, tolerance=bound
    )


def create_adversarial_rows(pattern, n, p):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((n, p))
    if pattern == "two values":
        return rng.choice([-0.1, 0.1], (n, p))
    if pattern == "rare ones":
        return (rng.random((n, p)) < 0.01) * 0.7
    if pattern == "trend":
        return x + np.linspace(0, 1e6, n)[:, None] + 1e12
    if pattern == "step":
        return x + 1e8 * (np.arange(n) > n // 7)[:, None]
    if pattern == "first row is an outlier":
        x[0] = 1e9
    if pattern == "sampled rows are outliers":
        x[:: (n // 128) | 1] += 1e7
    if pattern == "mixed units":
        x = (x + 1e6) * 10.0 ** np.linspace(-100, 100, p)
    return x


ADVERSARIAL_PATTERNS = ["two values", "rare ones", "trend", "step", "first row is an outlier"]


@pytest.mark.parametrize(
    "pattern", [*ADVERSARIAL_PATTERNS, "sampled rows are outliers", "mixed units"]
)
@pytest.mark.parametrize(("n", "p"), [(300_000, 2), (5000, 70)])
@pytest.mark.parametrize(("precision", "bound"), [("double", 1e-14), ("single", 3e-5)])
def test_error_bound_holds_for_adversarial_data(pattern, n, p, precision, bound):
    x = create_adversarial_rows(pattern, n, p)
    assert measure_covariance_error(sp.accumulate(x, precision=precision), x) <= bound
    assert measure_covariance_error(accumulate_in_batches(x, n, precision=precision), x) <= bound


@pytest.mark.parametrize("weight_range", [1, 1e3, 1e30])
@pytest.mark.parametrize("batch_size", [1, 300, 10**6])
def test_error_bound_holds_for_uneven_weights(weight_range, batch_size):
    x = create_rows(5000, 4, 1e12)
    weights = weight_range ** np.random.default_rng(0).uniform(-1, 1, len(x))
    weights[::5] = 0
    x[::5] = -1e15
    assert_moments_match(accumulate_in_batches(x, batch_size, weights), x, weights)


def test_a_snapshot_after_every_row_does_not_drift():
    x, accumulator = create_rows(20_000, 2, 1e12), sp.Accumulator()
    for row in x:
        moments = accumulator.update(row).moments
    assert_moments_match(moments, x)


@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
@pytest.mark.parametrize("p", [3, 100])
def test_8_bit_values_are_summed_without_rounding(dtype, p):
    # The extremes of the type make the largest sums.
    x = np.random.default_rng(0).choice([0, 0, 0, 128, 255], (4000, p)).astype(dtype)
    exact = x.astype(np.int64)
    expected = (len(x) * (exact.T @ exact) - np.outer(exact.sum(0), exact.sum(0))) / len(x)
    np.testing.assert_array_equal(accumulate_in_batches(x, len(x)).scatter, expected)
    assert_moments_match(sp.accumulate(x, weights=np.arange(4000) / 7), x, np.arange(4000) / 7)


@pytest.mark.parametrize("dtype", ["i8", "u8", np.longdouble])
def test_values_beyond_float64_precision_are_accurate(dtype):
    small = np.random.default_rng(0).integers(0, 10**7, (3000, 3))
    small[:, 2] = 77
    moments = sp.accumulate(small.astype(dtype) + np.array(1_700_000_000_000_000_001, dtype))
    assert measure_covariance_error(moments, small) <= 1e-14
    assert moments.variance()[2] == 0


@pytest.mark.parametrize("precision", ["double", "single"])
def test_a_constant_column_has_no_variance_under_weights(precision):
    x = create_rows(9000, 3)
    x[:, 1], x[0, 1] = 0.1, 55.0
    weights = np.random.default_rng(0).random(len(x))
    weights[0] = 0
    assert not accumulate_in_batches(x, 1000, weights, precision=precision).scatter[1].any()


def compute_jacobi_eigenvalues(matrix):
    """Cyclic Jacobi on an object array of Decimals."""
    for _ in range(12):
        for i in range(len(matrix)):
            for j in range(i):
                if abs(matrix[i, j]) > Decimal("1e-70"):
                    ratio = (matrix[j, j] - matrix[i, i]) / (2 * matrix[i, j])
                    tangent = Decimal(1).copy_sign(ratio) / (abs(ratio) + (ratio**2 + 1).sqrt())
                    cosine = 1 / (tangent**2 + 1).sqrt()
                    rotation = np.array([[cosine, -tangent * cosine], [tangent * cosine, cosine]])
                    matrix[[i, j]] = rotation @ matrix[[i, j]]
                    matrix[:, [i, j]] = matrix[:, [i, j]] @ rotation.T
    return np.sort(matrix.diagonal().astype(float))[::-1]


@pytest.mark.parametrize(
    "scales",
    [
        [1, 1, 1e8, 1, 1, 1e8, 1, 1],
        [1e-4, 1e4, 1, 1e-4, 1e2, 1e-2, 1e4, 1],
        [1, 1, 1, 1, 1, 1, 1, 1e-8],
        [1, 1e3, 1, 1, 1, 1, 1, 1],
        [1e8, 1] * 15,
    ],
)
@pytest.mark.parametrize("k", [None, 4])
def test_eigenvalues_have_small_relative_error_in_mixed_units(scales, k):
    x = create_rows(200, len(scales), offset=5) * scales
    with localcontext(prec=80):
        exact = np.vectorize(Decimal)(x)
        exact -= exact.sum(axis=0) / len(x)
        expected = compute_jacobi_eigenvalues(exact.T @ exact / len(x))[:k]
    model = sp.pca(x, k)
    np.testing.assert_allclose(model.variances, expected, rtol=1e-9)
    np.testing.assert_allclose(model.transform(x).var(axis=0), expected, rtol=1e-9)


@pytest.mark.parametrize("feature_count", [4, 100, 200])
def test_variance_is_accurate_with_one_outlier_in_a_constant_column(feature_count):
    for value in np.linspace(1e6, 2e6, 8):
        x = np.full((4096, feature_count), value)
        x[0] = 0
        expected = value**2 * 4095 / 4096**2
        np.testing.assert_allclose(sp.accumulate(x).variance(), expected, rtol=1e-14)
