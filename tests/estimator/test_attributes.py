import pickle

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError

import streampca as sp
from tests.helpers import assert_moments_match, create_rows

X = create_rows(60, 5, offset=5)


def flip_components(estimator):
    estimator.components_ *= -1


def flip_one_component(estimator):
    estimator.components_[1] *= -1


def assign_mean(estimator):
    estimator.mean_ = np.arange(5.0)


def clear_mean(estimator):
    estimator.mean_[:] = 0


def assign_variances(estimator):
    estimator.explained_variance_ = estimator.explained_variance_ * 4


def assign_noise_variance(estimator):
    estimator.noise_variance_ /= 2


def truncate_components(estimator):
    estimator.components_ = estimator.components_[:2]
    estimator.explained_variance_ = estimator.explained_variance_[:2]
    estimator.n_components_, estimator.noise_variance_ = 2, 1e-3


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        flip_components,
        flip_one_component,
        assign_mean,
        clear_mean,
        assign_variances,
        assign_noise_variance,
        truncate_components,
    ],
)
def test_methods_follow_edited_attributes(edit, whiten):
    estimator, reference = (cls(3, whiten=whiten).fit(X) for cls in (sp.StreamingPCA, PCA))
    estimator.transform(X)
    edit(estimator), edit(reference)
    estimator, scores = pickle.loads(pickle.dumps(estimator)), reference.transform(X)
    np.testing.assert_allclose(estimator.transform(X), scores, atol=1e-9)
    np.testing.assert_allclose(
        estimator.inverse_transform(scores), reference.inverse_transform(scores), atol=1e-9
    )
    assert len(estimator.get_feature_names_out()) == scores.shape[1]
    if not whiten:
        assert estimator.score(X) == pytest.approx(reference.score(X))


def test_edits_never_reach_the_moments():
    estimator = sp.StreamingPCA(2).partial_fit(X[:30])
    clear_mean(estimator), flip_components(estimator)
    assert estimator.model_.moments is None
    assert_moments_match(estimator.partial_fit(X[30:]).moments_, X)
    np.testing.assert_allclose(estimator.transform(X), PCA(2).fit_transform(X), atol=1e-9)


@pytest.mark.parametrize("name", ["components_", "mean_", "explained_variance_"])
def test_invalid_attribute_is_refused(name):
    with pytest.raises(NotFittedError):
        setattr(sp.StreamingPCA(2), name, [1.0])
    estimator = sp.StreamingPCA(2).fit(X)
    setattr(estimator, name, [-1.0])
    with pytest.raises(sp.StreamPCAError, match=f"{name} must have shape"):
        estimator.transform(X)


def test_dropping_the_moments_gives_a_small_pickle_and_file(tmp_path):
    rows = np.random.default_rng(0).normal(size=(8, 1500))
    estimator = sp.StreamingPCA(2).fit(rows)
    scores = estimator.transform(rows)
    contents = pickle.dumps(estimator.drop_moments())
    sp.save(estimator.model_, tmp_path / "model.npz")
    assert max(len(contents), (tmp_path / "model.npz").stat().st_size) < 100_000
    for loaded in pickle.loads(contents), sp.load(tmp_path / "model.npz"):
        np.testing.assert_array_equal(loaded.transform(rows), scores)
    with pytest.raises(sp.StreamPCAError, match="dropped its moments"):
        estimator.partial_fit(rows)
