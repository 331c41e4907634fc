from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import streampca as sp
from tests.helpers import assert_moments_match, snapshot_directory, write_zarr
from tests.incremental.rows import X

pytestmark = pytest.mark.usefixtures("disable_settle_delay")


def test_appended_rows_are_added_once(fitted_store, state_path):
    path, array = fitted_store
    stale_array = zarr.open_array(path, mode="r")
    for stop, source in (301, path), (640, stale_array), (1000, f"{path}/../x.zarr/"):
        array.append(X[array.shape[0] : stop])
        model = sp.update(state_path, source)
        assert_moments_match(model, X[:stop])
        assert (model.n_components, model.ddof) == (2, 1)
    before = snapshot_directory(path.parent), state_path.stat().st_mtime_ns
    assert_moments_match(sp.update(state_path, path), X)
    assert (snapshot_directory(path.parent), state_path.stat().st_mtime_ns) == before
    assert sp.update(state_path, path, 4).n_components == sp.load(state_path).n_components == 4


def test_empty_directory_creates_no_state_file(tmp_path, state_path):
    assert sp.update(state_path, tmp_path).count == 0
    assert not snapshot_directory(tmp_path)


def test_concurrent_updates_lose_no_rows(tmp_path, state_path):
    for index, part in enumerate(np.split(X, 10)):
        np.save(tmp_path / f"{index}.npy", part)
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda n: sp.update(state_path, tmp_path / f"{n % 10}.npy"), range(20)))
    assert_moments_match(sp.load(state_path), X)


def test_saved_settings_are_reused_and_enforced(tmp_path, state_path):
    path, x = write_zarr(tmp_path / "x.zarr", X[:300]), X.copy()
    sp.update(state_path, path, columns=[4, 1], precision="single", standardize=True)
    x[500, 1] = np.nan
    zarr.open_array(path).append(x[300:])
    for options, message in [
        ({}, "NaN at row 500, column 1"),
        ({"precision": "double"}, 'made with precision="single"'),
        ({"columns": [0, 1]}, "other columns"),
        ({"weights": np.ones(1000)}, "without row weights"),
        ({"window": 5}, "window=None"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            sp.update(state_path, path, **options)
    model = sp.update(state_path, path, missing="drop", columns=[4, 1])
    assert_moments_match(model, np.delete(X, 500, 0)[:, [4, 1]], tolerance=3e-5)
    assert model.pca_options.standardize
    with pytest.raises(sp.StreamPCAError, match='made with missing="drop"'):
        sp.update(state_path, path, missing="error")


def test_saved_weight_source_is_reused(tmp_path, state_path):
    weights = np.arange(1000.0) + 1
    paths = write_zarr(tmp_path / "x.zarr", X[:300]), write_zarr(tmp_path / "w.zarr", weights[:300])
    sp.update(state_path, paths[0], weights=paths[1])
    for path, data in zip(paths, (X, weights), strict=True):
        zarr.open_array(path).append(data[300:])
    assert_moments_match(sp.update(state_path, paths[0]), X, weights)


@pytest.mark.parametrize("window_options", [{"window": 450}, {"half_life": 100}])
def test_window_and_half_life_persist_across_updates(tmp_path, state_path, window_options):
    path = write_zarr(tmp_path / "x.zarr", X[:300])
    sp.update(state_path, path, **window_options)
    for stop in 310, 1000:
        array = zarr.open_array(path)
        array.append(X[array.shape[0] : stop])
        model = sp.update(state_path, path)
    if "window" in window_options:
        assert_moments_match(model, X[-450:])
    else:
        assert_moments_match(model, X, 0.5 ** (np.arange(1000)[::-1] / 100))


def test_window_adds_rows_in_order(tmp_path, state_path):
    path = write_zarr(tmp_path / "x.zarr", X[:400], (100, 6))
    (path / "c/2/0").unlink()
    with pytest.raises(sp.StreamPCAError, match="c/2/0 .* is not stored"):
        sp.update(state_path, path, window=150)
    assert_moments_match(sp.update(state_path, path, window=150, rows=slice(200)), X[50:200])
    zarr.open_array(path)[200:300] = X[200:300]
    assert_moments_match(sp.update(state_path, path), X[250:400])


def test_saved_accumulator_preserves_its_type(fitted_store, state_path):
    sp.save(sp.Accumulator().update(X[300:]), state_path)
    accumulator = sp.update(state_path, fitted_store[0])
    assert isinstance(accumulator, sp.Accumulator)
    assert_moments_match(accumulator, X)


def test_in_memory_source_is_rejected(state_path):
    with pytest.raises(sp.StreamPCAError, match="stored at a path or URL"):
        sp.update(state_path, X)
    assert not snapshot_directory(state_path.parent)


def test_glob_without_matches_is_logged(tmp_path, caplog):
    assert sp.update(tmp_path / "m.npz", tmp_path / "missing*.npy").count == 0
    assert "No data file matches" in caplog.text
