"""State files saved by earlier releases load completely, and can be updated and merged.

tests/released/N holds one of each kind in format version N. The files are never saved again.
"""

import json
from pathlib import Path

import fsspec
import numpy as np
import pytest

import streampca as sp
from streampca.persistence.state_file import FORMAT_VERSION
from tests.helpers import assert_moments_match

# Exact integers, so that no library's version can change them.
ROWS = (np.arange(240.0).reshape(40, 6) ** 2 % 31) + 1e9
ROWS_WITH_NAN = np.where(np.arange(240).reshape(40, 6) % 17 == 3, np.nan, ROWS)
SOURCE = "memory://released/rows.npy"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def released_directory(request):
    return Path(__file__).parents[1] / "released" / str(request.param)


def test_model_loads_with_its_manifest(released_directory):
    model = sp.load(released_directory / "model.npz")
    assert_moments_match(model, ROWS[:30:2])
    expected = sp.pca(
        ROWS[:30:2], 2, standardize=True, whiten=True, ddof=1, feature_weights=range(1, 7)
    )
    assert model.pca_options == expected.pca_options
    np.testing.assert_allclose(model.transform(ROWS), expected.transform(ROWS), atol=1e-12)
    with fsspec.open(SOURCE, "wb") as file:
        np.save(file, ROWS)
    assert_moments_match(model.moments + sp.accumulate(SOURCE, rows=slice(1, 30, 2)), ROWS[:30])
    with pytest.raises(sp.StreamPCAError, match="overlap"):
        model.moments + sp.accumulate(SOURCE, rows=slice(28, 30))


@pytest.mark.parametrize("name", ["model", "imputed", "window", "wide"])
def test_saving_keeps_every_key_of_the_current_format(name, tmp_path):
    released = Path(__file__).parents[1] / "released" / str(FORMAT_VERSION) / f"{name}.npz"
    sp.save(sp.load(released), tmp_path / "saved.npz")
    with np.load(released) as expected, np.load(tmp_path / "saved.npz") as saved:
        assert sorted(saved) == sorted(expected)
        assert json.loads(saved["header"].tobytes()) == json.loads(expected["header"].tobytes())
        for key in set(expected) - {"header"}:
            np.testing.assert_allclose(saved[key], expected[key], rtol=1e-15, atol=1e-12)


def test_imputed_moments_load_and_merge(released_directory):
    total = sp.load(released_directory / "imputed.npz") + sp.accumulate(
        ROWS_WITH_NAN[30:], missing="mean"
    )
    expected = sp.accumulate(ROWS_WITH_NAN, missing="mean").covariance()
    np.testing.assert_allclose(total.covariance(), expected, atol=1e-12)


def test_window_accumulator_loads_and_updates(released_directory):
    assert_moments_match(sp.load(released_directory / "window.npz").update(ROWS[30:]), ROWS[-12:])


def test_wide_model_loads_with_its_grid(released_directory):
    model = sp.load(released_directory / "wide.npz")
    assert model.to_xarray()["components"].shape == (2, 2, 3)
    np.testing.assert_allclose(model.transform(ROWS), sp.pca(ROWS, 2).transform(ROWS), atol=1e-11)


def write_source(path, rows):
    with fsspec.open(path, "wb") as file:
        np.save(file, rows)


def test_model_is_updated_and_then_detects_changes(released_directory, tmp_path):
    path = (released_directory / "model.npz").copy(tmp_path / "model.npz")
    write_source(SOURCE, ROWS[::-1])
    with pytest.raises(sp.StreamPCAError, match="rewritten"):
        sp.update(path, SOURCE)
    write_source(SOURCE, ROWS)
    assert_moments_match(sp.update(path, SOURCE), ROWS)
    (entry,) = sp.load(path).moments.manifest
    assert [bool(version.token) for version in entry.versions] == [True]
    write_source(SOURCE, ROWS[::-1])
    assert_moments_match(sp.update(path, SOURCE, on_change="replace"), ROWS)


def test_segments_load_and_are_recomputed(tmp_path):
    path = (Path(__file__).parents[1] / "released/2/segments.npz").copy(tmp_path / "model.npz")
    assert [segment.row_count for segment in sp.load(path).moments.segments] == [10, 10, 10]
    for day in 0, 2, 3:
        write_source(f"memory://released/days/{day}.npy", ROWS[10 * day :][:10])
    assert_moments_match(sp.update(path, "memory://released/days"), np.r_[ROWS[:10], ROWS[20:]])
