"""`Accumulator` with several sample dimensions, on the host."""

import pickle

import numpy as np
import pytest

import streampca as sp
from tests.helpers import assert_moments_match, create_rows

HIDDEN, MASK = create_rows(48, 5).reshape(6, 8, 5), np.tri(6, 8)


def test_weights_have_the_shape_of_the_sample_dimensions():
    hidden, weights = np.where(MASK[..., None], HIDDEN, np.nan), MASK * np.arange(1, 9)
    accumulator = sp.Accumulator(sample_dims=(0, 1)).update(hidden[:3], weights[:3])
    accumulator = pickle.loads(pickle.dumps(accumulator)).update(hidden, np.zeros((6, 8)))
    accumulator.update(hidden[3:].reshape(-1, 5), weights[3:].ravel())
    assert_moments_match(accumulator, HIDDEN[MASK > 0], weights[MASK > 0])


def test_sample_dimensions_may_be_in_any_position_or_named():
    xr = pytest.importorskip("xarray")
    channels_first, rows = HIDDEN.transpose(0, 2, 1), HIDDEN.reshape(-1, 5)
    assert_moments_match(sp.Accumulator(sample_dims=(0, -1)).update(channels_first), rows)
    labeled = xr.DataArray(channels_first, dims=["batch", "feature", "token"])
    assert_moments_match(sp.Accumulator(sample_dims=["batch", "token"]).update(labeled), rows)


def test_a_model_transforms_batches_and_plain_rows():
    model = sp.pca(sp.Accumulator(sample_dims=(0, 1)).update(HIDDEN), 2)
    expected = sp.pca(HIDDEN.reshape(-1, 5), 2).transform(HIDDEN[0])
    np.testing.assert_allclose(model.transform(HIDDEN)[:8], expected, atol=1e-12)
    np.testing.assert_allclose(model.transform(HIDDEN[0], workers=1), expected, atol=1e-12)


def test_errors_name_the_shape_the_axis_or_the_row():
    accumulator = sp.Accumulator(sample_dims=(0, 1))
    with pytest.raises(sp.StreamPCAError, match=r"shape \(8, 6\).*48 rows in the shape \(6, 8\)"):
        accumulator.update(HIDDEN, MASK.T)
    with pytest.raises(sp.StreamPCAError, match="axis 3, but the batch has only 3"):
        sp.Accumulator(sample_dims=(0, 3)).update(HIDDEN)
    hidden = HIDDEN.copy()
    hidden[2, 1, 4] = np.nan
    with pytest.raises(sp.StreamPCAError, match="NaN at row 17, column 4"):
        accumulator.update(hidden, MASK)
    assert accumulator.count == 0
