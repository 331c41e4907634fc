import numpy as np
import pytest
import scipy.linalg

import streampca as sp
from tests.helpers import create_rows

X, Y = create_rows(400, 6, 0), 2 * create_rows(300, 6, 0.5, seed=1)


def test_distance_matches_the_matrix_square_root_formula():
    a, b = np.cov(X.T), np.cov(Y.T)
    expected = ((X.mean(0) - Y.mean(0)) ** 2).sum()
    expected += np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b))
    actual = sp.frechet_distance(sp.pca(X, 1), sp.Accumulator().update(Y))
    assert actual == pytest.approx(expected, rel=1e-13)


def test_singular_covariances_at_a_large_offset_keep_their_digits():
    x = np.random.default_rng(0).integers(-9, 9, (10, 50))
    # For rows that differ by a factor of 3, the distance is 4 times the mean squared norm.
    first, second = (sp.accumulate(factor * x + 1e12) for factor in (1, 3))
    expected = 4 * (x**2).sum(axis=1).mean()
    assert sp.frechet_distance(first, second, ddof=0) == pytest.approx(expected, rel=1e-13)
    assert 0 <= sp.frechet_distance(first, first) < 1e-14 * expected
    constant = sp.accumulate(np.zeros((2, 50)))
    assert sp.frechet_distance(constant, sp.accumulate(x), 0) == pytest.approx(expected / 4)


def test_named_columns_are_matched():
    pd = pytest.importorskip("pandas")
    first, second = (pd.DataFrame(x, columns=list("abcdef")) for x in (X, Y))
    actual = sp.frechet_distance(sp.accumulate(first), sp.accumulate(second[list("fbdcea")]))
    assert actual == pytest.approx(sp.frechet_distance(sp.accumulate(X), sp.accumulate(Y)))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (sp.accumulate(Y[:, :5]), "6 features and the other 5"),
        (sp.accumulate(Y * [1, 1, np.nan, 1, 1, 1]), "Column 2 is masked"),
        (sp.accumulate(Y, preprocess="l2"), 'preprocess="l2"'),
        (sp.Accumulator(), "no rows"),
        (Y, "second must be Moments"),
    ],
    ids=["features", "mask", "preprocess", "empty", "array"],
)
def test_states_that_cannot_be_compared_are_refused(other, message):
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.frechet_distance(sp.accumulate(X), other)
