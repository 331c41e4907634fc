import numpy as np
import pytest
from sklearn.decomposition import PCA

import streampca as sp
from tests.helpers import compute_reference_moments, create_rows

X = create_rows(400, 8, 1e6)


def test_components_are_orthonormal_eigenvectors_of_covariance():
    model, covariance = sp.pca(X), compute_reference_moments(X)[1].astype(float)
    for component, variance in zip(model.components, model.variances, strict=True):
        assert component @ covariance @ component == pytest.approx(variance, rel=1e-13)
        np.testing.assert_allclose(covariance @ component, variance * component, rtol=0, atol=1e-13)
    np.testing.assert_allclose(model.components @ model.components.T, np.eye(8), atol=1e-14)


@pytest.mark.parametrize("n_components", range(1, 8))
@pytest.mark.parametrize("whiten", [False, True])
def test_reconstruction_error_equals_dropped_variance(n_components, whiten):
    x = create_rows(400, 8, 10)
    model = sp.pca(x, n_components, whiten=whiten)
    error = ((x - model.inverse_transform(model.transform(x))) ** 2).sum(axis=1).mean()
    assert error == pytest.approx(sp.pca(x).variances[n_components:].sum(), rel=1e-12)
    assert error == pytest.approx(model.dropped_variance, rel=1e-12)


@pytest.mark.parametrize("n_components", [None, 3, 0.5, 0.95, "mle"])
@pytest.mark.parametrize("whiten", [False, True])
def test_model_matches_sklearn_full_svd_including_signs(n_components, whiten):
    x = create_rows(400, 8, 1e12)
    model, reference = (
        sp.pca(x, n_components, whiten=whiten, ddof=1),
        PCA(n_components, whiten=whiten, svd_solver="full"),
    )
    scores = reference.fit_transform(x - x[0])
    np.testing.assert_allclose(model.variances, reference.explained_variance_, rtol=1e-13)
    np.testing.assert_allclose(
        model.variance_ratio, reference.explained_variance_ratio_, rtol=1e-13
    )
    np.testing.assert_allclose(model.components, reference.components_, atol=1e-12)
    np.testing.assert_allclose(model.transform(x), scores, atol=1e-11)


def test_uncentered_model_equals_truncated_svd():
    x = create_rows(offset=2)
    model = sp.pca(x, 3, center=False)
    _, singular_values, right_vectors = np.linalg.svd(x, full_matrices=False)
    np.testing.assert_allclose(model.singular_values, singular_values[:3], rtol=1e-13)
    np.testing.assert_allclose(
        np.abs(model.transform(x)), np.abs(x @ right_vectors[:3].T), atol=1e-11
    )


def test_signs_are_stable_under_ties():
    for seed in range(20):
        model = sp.pca(create_rows(50, 2, seed=seed), standardize=True)
        assert (model.components[:, 0] > 0).all()


@pytest.mark.parametrize("precision", ["double", "single"])
@pytest.mark.parametrize(("n", "p", "rank"), [(3000, 12, 5), (3000, 300, 120), (20, 90, 19)])
def test_variances_below_rounding_error_are_zero(n, p, rank, precision):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, p)) * rng.uniform(0.1, 9, p)
    model = sp.pca(x, whiten=True, precision=precision)
    assert np.count_nonzero(model.variances) == rank
    assert not model.transform(x)[:, rank:].any()
    gram = model.components @ model.components.T
    np.testing.assert_allclose(gram, np.eye(min(n, p)), atol=1e-13)
    assert sp.pca(model, 1 - 1e-16).n_components == rank


def test_saved_moments_are_solved_without_reading_data(tmp_path):
    model = sp.pca(X, 2)
    sp.save(model, tmp_path / "m.npz")
    for state in model, model.moments, tmp_path / "m.npz", sp.Accumulator().update(X):
        from_state = sp.pca(state, 3, standardize=True, exclude=[0])
        from_data = sp.pca(X, 3, standardize=True, exclude=[0])
        np.testing.assert_allclose(from_state.transform(X), from_data.transform(X), atol=1e-12)
    with pytest.raises(sp.StreamPCAError, match="rows applies when data is read"):
        sp.pca(model, rows=slice(3))


@pytest.mark.parametrize("n_components", [0, -1, 1.0, 2.5, True, "all", 9])
def test_invalid_n_components_is_rejected(n_components):
    with pytest.raises(sp.StreamPCAError, match="n_components"):
        sp.pca(X, n_components)
