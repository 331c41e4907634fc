import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA, IncrementalPCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import streampca as sp
from streampca import StreamingPCA
from streampca.api import running_fit
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(300, 7, offset=5)
ATTRIBUTES = "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_"
ATTRIBUTES += " noise_variance_ n_components_ n_features_in_"


@estimator_checks.parametrize_with_checks([StreamingPCA(), StreamingPCA(1, whiten=True)])
def test_conformance(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_conformance_of_names_and_output(check):
    getattr(estimator_checks, check)("StreamingPCA", StreamingPCA())


@pytest.mark.parametrize("n_components", [None, 3, 0.8, "mle"])
def test_results_match_sklearn_pca(n_components):
    estimator, reference = (
        cls(n_components, svd_solver="full", random_state=0).fit(X) for cls in (StreamingPCA, PCA)
    )
    for name in [*ATTRIBUTES.split(), "n_samples_"]:
        np.testing.assert_allclose(
            getattr(estimator, name), getattr(reference, name), atol=1e-11, err_msg=name
        )
    calls = {"get_covariance": [], "get_precision": [], "transform": [X], "score_samples": [X]}
    calls |= {"score": [X], "inverse_transform": [reference.transform(X)]}
    for name, arguments in calls.items():
        actual, expected = (getattr(fitted, name)(*arguments) for fitted in (estimator, reference))
        np.testing.assert_allclose(actual, expected, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("rank", [1, 3, 6])
def test_mle_matches_sklearn(rank):
    rng = np.random.default_rng(rank)
    x = rng.standard_normal((80, rank)) @ rng.standard_normal((rank, 12))
    x += rng.standard_normal(x.shape)
    assert StreamingPCA("mle").fit(x).n_components_ == PCA("mle").fit(x).n_components_


def test_full_rank_results_match_incremental_pca():
    estimator, reference = StreamingPCA(batch_size=50), IncrementalPCA(batch_size=50)
    for batch in np.split(X, 3):
        estimator.partial_fit(batch), reference.partial_fit(batch)
    for name in [*ATTRIBUTES.split(), "n_samples_seen_", "var_"]:
        np.testing.assert_allclose(
            getattr(estimator, name), getattr(reference, name), atol=1e-11, err_msg=name
        )


def test_accepts_all_sklearn_parameters():
    assert StreamingPCA().get_params().keys() >= {
        *PCA().get_params(),
        *IncrementalPCA().get_params(),
    }


def test_partial_fit_accepts_single_rows_and_solves_lazily(monkeypatch):
    solve_calls, solve = [], running_fit.solve_moments
    monkeypatch.setattr(
        running_fit, "solve_moments", lambda *args: solve_calls.append(1) or solve(*args)
    )
    estimator = StreamingPCA(3)
    for index, row in enumerate(X):
        estimator.partial_fit(row if index % 2 else row[np.newaxis])
    assert (estimator.n_samples_seen_, estimator.mean_.shape, solve_calls) == (300, (7,), [])
    np.testing.assert_allclose(estimator.transform(X), PCA(3).fit_transform(X), atol=1e-11)
    assert estimator.components_.shape == (3, 7)
    assert solve_calls == [1]


def test_partial_fit_continues_from_any_source(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", X[:100])
    for source in path, da.from_array(X[:100], 30), iter(np.split(X[:100], 4)), [X[:1], X[1:100]]:
        estimator = pickle.loads(pickle.dumps(StreamingPCA(2).fit(source).partial_fit(X[100:200])))
        assert_moments_match(estimator.partial_fit(da.from_array(X[200:], 30)).moments_, X)
    np.testing.assert_allclose(estimator.transform(path), estimator.transform(X[:100]), atol=1e-13)
    assert estimator.score(path) == pytest.approx(estimator.score(X[:100]), rel=1e-14)
    assert isinstance(estimator.transform(da.from_array(X)), da.Array)
    with pytest.raises(sp.StreamPCAError, match="overlap"):
        StreamingPCA().fit(path).partial_fit(path)
    with pytest.raises(sp.StreamPCAError, match="only once"):
        StreamingPCA().fit_transform(iter([X]))


def test_failed_fit_keeps_previous_state():
    estimator = StreamingPCA(2).fit(X)
    for method in estimator.fit, estimator.partial_fit:
        for invalid_input in np.full((5, 3), np.nan), X * np.inf, iter([X, X * np.nan]):
            with pytest.raises(ValueError, match="NaN|inf|features"):
                method(invalid_input)
    assert estimator.n_features_in_ == 7
    assert_moments_match(estimator.moments_, X)


def test_sample_weight():
    weights = np.arange(300) % 3
    repeated = PCA(2).fit(X.repeat(weights, axis=0))
    for method in StreamingPCA(2).fit, StreamingPCA(2).partial_fit:
        actual = method(X, sample_weight=weights).explained_variance_
        np.testing.assert_allclose(actual, repeated.explained_variance_, rtol=1e-11)


def test_windows_and_decay():
    windowed, decayed = (
        StreamingPCA(window=120).fit(X[:200]),
        StreamingPCA(half_life=50).fit(X[:200]),
    )
    assert_moments_match(windowed.partial_fit(X[200:]).moments_, X[-120:])
    assert_moments_match(
        decayed.partial_fit(X[200:]).moments_, X, 0.5 ** (np.arange(300)[::-1] / 50)
    )


def test_pipeline_and_grid_search():
    frame, labels = pd.DataFrame(X, columns=list("abcdefg")), X[:, 0] > 5
    pipeline = make_pipeline(StandardScaler(), StreamingPCA(), LogisticRegression())
    grid = {"streamingpca__n_components": [1, 7]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2).fit(frame, labels)
    assert search.best_params_ == {"streamingpca__n_components": 7}
    scores = search.best_estimator_[:2].transform(frame)
    assert list(scores.columns) == [f"streamingpca{i}" for i in range(7)]


def test_likelihood_is_invariant_to_whitening_and_standardizing():
    expected = StreamingPCA().fit(X).score_samples(X)
    for other in StreamingPCA(whiten=True), StreamingPCA(standardize=True):
        np.testing.assert_allclose(other.fit(X).score_samples(X), expected, rtol=1e-12)


def test_unfitted_estimator_raises():
    assert not hasattr(StreamingPCA(), "components_")
    with pytest.raises(NotFittedError):
        StreamingPCA().transform(X)


def test_partial_fit_applies_or_rejects_parameters():
    x = create_rows(50)
    with_missing_values = np.r_[x, np.full((1, 6), np.nan)]
    for call, message in [
        (lambda: StreamingPCA(device="cuda:99").partial_fit(x), "not available"),
        (lambda: StreamingPCA(solver="svd").partial_fit(x), "solver must be"),
        (lambda: StreamingPCA(memory="1MB").partial_fit(np.ones((9, 2000))), "memory"),
        (lambda: StreamingPCA().partial_fit(x).set_params(window=5).partial_fit(x), "window"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    switched = (
        StreamingPCA().partial_fit(x).set_params(missing="drop").partial_fit(with_missing_values)
    )
    assert switched.partial_fit(with_missing_values).n_samples_ == 150


def test_sample_weight_accepts_column_name():
    frame = pd.DataFrame(create_rows(50, 4), columns=list("abcw"))
    expected = StreamingPCA(2).fit(frame[list("abc")], sample_weight=frame["w"])
    for method in "fit", "partial_fit":
        estimator = getattr(StreamingPCA(2), method)(frame, sample_weight="w")
        np.testing.assert_allclose(
            estimator.transform(frame), expected.transform(frame[list("abc")])
        )


@pytest.mark.parametrize("row_count", [20, 50])
def test_total_weight_of_one_is_rejected(row_count):
    with pytest.raises(ValueError, match="counts as repeats"):
        StreamingPCA(2).fit(create_rows(row_count), sample_weight=np.full(row_count, 1 / row_count))


def test_missing_drop_is_consistent_across_methods():
    x = create_rows(50)
    x[:, 1] = x[7, 2] = np.nan
    complete_rows = np.delete(np.delete(x, 7, axis=0), 1, axis=1)
    for method in "fit", "partial_fit":
        estimator = getattr(StreamingPCA(2, missing="drop"), method)(x)
        assert estimator.score(x) == pytest.approx(
            StreamingPCA(2).fit(complete_rows).score(complete_rows)
        )
