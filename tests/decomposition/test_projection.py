import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import streampca as sp
from tests.helpers import create_rows

X = create_rows(400, 8, 1e6)


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype", "expected"),
    [
        ("f4", None, "f4"),
        ("f8", None, "f8"),
        ("u1", None, "f8"),
        ("f4", "f8", "f8"),
        ("f8", "f2", "f2"),
    ],
)
def test_score_dtype_follows_input_unless_specified(input_dtype, output_dtype, expected):
    x = create_rows(offset=100, dtype=input_dtype)
    model = sp.pca(x, 2)
    assert model.transform(x, dtype=output_dtype).dtype == expected
    assert model.transform(da.from_array(x, 99), dtype=output_dtype).compute().dtype == expected


def test_transform_and_inverse_are_lazy_for_dask():
    def fail_on_compute(*_, **__):
        raise AssertionError("a lazy operation triggered a computation")

    model, array = sp.pca(X), da.from_array(X, (64, 3))
    with dask.config.set(scheduler=fail_on_compute):
        scores = model.transform(array[array[:, 0] > 0])
        restored = model.inverse_transform(model.transform(array))
    np.testing.assert_allclose(scores.compute(), model.transform(X), atol=1e-12)
    np.testing.assert_allclose(restored.compute(), X, rtol=1e-15)


def test_single_row_and_empty_inputs_preserve_dimensions():
    model = sp.pca(X, 2)
    np.testing.assert_array_equal(model.transform(X[3]), model.transform(X[3:4])[0])
    assert model.inverse_transform([1.0, 2.0]).shape == (8,)
    assert model.transform(X[:0]).shape == (0, 2)


def test_transform_selects_fitted_columns():
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    model = sp.pca(frame, 2, columns=["g", "b"])
    expected = model.transform(X[:, [6, 1]])
    for source in X, frame, frame[["b", "a", "g"]]:
        np.testing.assert_allclose(model.transform(source), expected, atol=1e-12)


def test_transform_rejects_invalid_input_unless_policy_drops_it():
    x = X.copy()
    x[7, 3] = np.nan
    with pytest.raises(sp.StreamPCAError, match="NaN at row 7, column 3"):
        sp.pca(X).transform(x)
    assert np.flatnonzero(np.isnan(sp.pca(x, missing="drop").transform(x)).all(axis=1)) == [7]
    with pytest.raises(sp.StreamPCAError, match="has 7 features, but the model has 8"):
        sp.pca(X).transform(X[:, 1:])
    with pytest.raises(sp.StreamPCAError, match="the model has 2 components"):
        sp.pca(X, 2).inverse_transform(X)
    with pytest.raises(sp.StreamPCAError, match="dtype"):
        sp.pca(X).transform(X, dtype="int32")
