import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import streampca as sp
from tests.monitoring.sensor_data import TRAINING_ROWS, create_sensor_rows


def test_hotelling_limits_match_f_distribution():
    limits = sp.pca(TRAINING_ROWS[:40], 3, ddof=1).control_limits(0.03)
    expected = [k * 39 * 41 / (40 * (40 - k)) * stats.f.isf(0.01, k, 40 - k) for k in (3, 10)]
    assert_allclose([limits.t2, limits.mahalanobis**2], expected, rtol=1e-10)


@pytest.mark.parametrize(("n", "p", "k"), [(30, 10, 3), (40, 200, 5), (3000, 60, 2), (100, 10, 9)])
def test_false_positive_rate_does_not_exceed_alpha(n, p, k):
    new_rows, false_positive_rates = create_sensor_rows(4000, 100, p), []
    for seed in range(8):
        model = sp.pca(create_sensor_rows(n, seed, p), k)
        false_positive_rates.append(model.odd_rows(new_rows, alpha=0.01).n_odd / len(new_rows))
    assert 0 < np.mean(false_positive_rates) <= 0.012


@pytest.mark.parametrize("k", [2, 3, None])
def test_default_alpha_reports_no_outliers_in_normal_data(k):
    report = sp.pca(TRAINING_ROWS, k).odd_rows(create_sensor_rows(200_000, 1))
    assert (report.count, report.n_odd, report.alpha) == (200_000, 0, 0.01 / 200_000)
