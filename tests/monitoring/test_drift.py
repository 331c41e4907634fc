import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import linalg

import streampca as sp
from tests.helpers import drop_scatter_matrix, run_cli
from tests.monitoring.sensor_data import MODEL, TRAINING_ROWS, create_sensor_rows


def test_compare_reports_angles_and_mean_shift():
    names = list("abcdefghij")
    other = create_sensor_rows(1500, 9) * np.linspace(1, 2, 10)
    first = sp.pca(pd.DataFrame(TRAINING_ROWS, columns=names), 3)
    second = sp.pca(pd.DataFrame(other, columns=names)[names[::-1]], 4)
    result = first.compare(second)
    expected = linalg.subspace_angles(MODEL.components.T, sp.pca(other, 4).components.T)
    assert_allclose(result.angles, expected, atol=1e-12)
    shift = other.mean(axis=0) - TRAINING_ROWS.mean(axis=0)
    assert_allclose(result.mean_shift, shift, atol=1e-12)
    assert_allclose(result.mean_shift_sigmas, shift / TRAINING_ROWS.std(axis=0), atol=1e-11)
    assert drop_scatter_matrix(MODEL).compare(MODEL).angles.max() < 1e-14
    other[:, 0] = np.nan
    sp.save(sp.accumulate(other), "other.npz")
    output = run_cli("compare m.npz other.npz -k 2 --json")
    assert (len(output["angles"]), output["mean_shift"][0]) == (2, None)
    assert_allclose(output["mean_distance"], np.linalg.norm(shift[1:]))
    assert f"{output['angles_degrees'][0]:.2f}°" in run_cli("compare m.npz other.npz -k 2")
