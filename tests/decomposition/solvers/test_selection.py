import pytest
import zarr

import streampca as sp
from streampca.api.fitting import prepare_job
from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.solvers.selection import choose_solver
from tests.decomposition.solvers.spectra import X
from tests.helpers import open_counting_array


@pytest.mark.parametrize(
    ("shape", "n_components", "solver"),
    [
        ((50, 4096), 5, "scatter"),
        ((500, 262_144), 10, "gram"),
        ((500, 50_000), 0.9, "gram"),
        ((2000, 200_000), 10, "krylov"),
        ((2000, 200_000), 200, "gram"),
        ((20_000, 20_000), 10, "krylov"),
        ((10**6, 50_000), 10, "krylov"),
        ((10**6, 5000), 0.9, "scatter"),
    ],
)
def test_auto_selects_solver_from_shape_and_budget(
    tmp_path, monkeypatch, shape, n_components, solver
):
    monkeypatch.undo()
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=(100, 4096), dtype="f4")
    job, options = prepare_job(tmp_path / "x.zarr", {"memory": "4GB"})
    assert choose_solver(job, options, PCAOptions(n_components), "auto").solver == solver


def test_unsupported_requests_are_rejected_before_reading(tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(10**5, 50_000), chunks=(100, 4096), dtype="f4")
    array, reads = open_counting_array(tmp_path / "x.zarr")
    for call, message in [
        (lambda: sp.pca(array, 0.9), "whole number"),
        (lambda: sp.pca(array, 10, memory="20MB"), "too low.*krylov. needs"),
        (lambda: sp.pca(iter([X]), 3, solver="gram"), "only once"),
        (lambda: sp.pca(X, 3, solver="krylov", part=(0, 2)), "could not be merged"),
        (lambda: sp.pca(X, 3, solver="svd"), "solver must be"),
    ]:
        with pytest.raises(sp.StreamPCAError, match=message):
            call()
    assert not reads
