from unittest.mock import Mock

import numpy as np
import pytest

import streampca as sp
from streampca.decomposition.solvers import krylov, selection
from tests.decomposition.solvers.spectra import X
from tests.helpers import create_rows, open_counting_array, write_zarr


def test_residuals_are_accurate_and_result_is_deterministic():
    model = sp.pca(X, 5, solver="krylov", workers=2)
    products = model.components @ sp.accumulate(X).covariance()
    residuals = np.linalg.norm(products / model.variances[:, None] - model.components, axis=1)
    np.testing.assert_allclose(model.residuals, residuals, rtol=1e-3, atol=1e-13)
    assert residuals.max() <= 1e-6
    assert (sp.pca(X, 5, solver="krylov", workers=2).components == model.components).all()


def test_nonconvergence_raises_error(monkeypatch):
    monkeypatch.setattr(krylov, "_MAX_PASSES", 2)
    with pytest.raises(sp.StreamPCAError, match="not converged after 2 passes"):
        sp.pca(X % 7, 5, solver="krylov")


@pytest.mark.parametrize("has_unsampled_variance", [False, True])
def test_sampled_start_finds_components_outside_sample(
    has_unsampled_variance, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((960, 400))
    x += rng.standard_normal((960, 5)) @ rng.standard_normal((5, 400))
    # These columns vary only in the first chunk, which is not in the sample.
    x[:, :3] = 0
    x[:10, :3] = has_unsampled_variance * 1e3 * rng.standard_normal((10, 3))
    array, reads = open_counting_array(write_zarr(tmp_path / "x.zarr", x + 1e6, (10, 400)))
    monkeypatch.setattr(krylov, "_MIN_SAMPLING_SECONDS", 0)
    monkeypatch.setattr(selection, "_MIN_CACHED_VALUES", np.inf)
    model = sp.pca(array, 5, solver="krylov")
    assert len(reads) == 96 * model.passes + 12
    np.testing.assert_allclose(model.variances, sp.pca(x + 1e6, 5).variances, rtol=1e-9)


def test_resume_after_sampling_is_bitwise_identical(tmp_path, monkeypatch):
    path, apply_step = (
        write_zarr(tmp_path / "x.zarr", create_rows(960, 300), (10, 300)),
        krylov.KrylovSolver.apply_step,
    )
    monkeypatch.setattr(krylov, "_MIN_SAMPLING_SECONDS", 0)
    monkeypatch.setattr(selection, "_MIN_CACHED_VALUES", np.inf)
    expected = sp.pca(path, 2, solver="krylov", checkpoint=tmp_path / "a.npz")
    monkeypatch.setattr(krylov.KrylovSolver, "apply_step", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        sp.pca(path, 2, solver="krylov", checkpoint=tmp_path / "b.npz")
    monkeypatch.setattr(krylov.KrylovSolver, "apply_step", apply_step)
    resumed = sp.pca(path, 2, solver="krylov", checkpoint=tmp_path / "b.npz")
    np.testing.assert_array_equal(resumed.components, expected.components)
