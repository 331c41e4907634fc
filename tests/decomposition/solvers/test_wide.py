"""Checkpoints, memory use and limitations that the Gram and Krylov solvers share."""

import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner

import streampca as sp
from streampca.cli.commands import main
from streampca.decomposition.solvers import gram, krylov
from tests.decomposition.solvers.spectra import WIDE_SOLVERS, X, create_rows_with_spectrum
from tests.helpers import measure_peak_bytes, write_zarr


@pytest.mark.parametrize(
    ("solver", "solver_class"), [("gram", gram.GramSolver), ("krylov", krylov.KrylovSolver)]
)
def test_checkpoint_resumes_between_passes(tmp_path, monkeypatch, solver, solver_class):
    path, apply_step, steps = (
        write_zarr(tmp_path / "x.zarr", X % 7, (25, 700)),
        solver_class.apply_step,
        [],
    )
    options = {"solver": solver, "checkpoint": tmp_path / "run.npz", "checkpoint_every": 0}
    expected = sp.pca(path, 3, solver=solver)

    def fail_third_step(self, step):
        steps.append(step)
        if len(steps) == 3:
            raise RuntimeError("injected failure")
        apply_step(self, step)

    monkeypatch.setattr(solver_class, "apply_step", fail_third_step)
    with pytest.raises(RuntimeError, match="injected failure"):
        sp.pca(path, 3, **options)
    with pytest.raises(sp.StreamPCAError, match="n_components=3, not 4"):
        sp.pca(path, 4, **options)
    model = sp.pca(path, 3, **options)
    assert (model.components == expected.components).all()
    assert len(steps) == 1 + expected.passes - (2 if solver == "gram" else 1)


def test_operations_that_need_moments_suggest_scatter_solver(tmp_path):
    path, state = write_zarr(tmp_path / "x.zarr", X), tmp_path / "m.npz"
    result = CliRunner().invoke(main, f"fit {path} -k 2 --solver gram -o {state}".split())
    assert result.exit_code == 0
    estimator = sp.StreamingPCA(2, solver="gram").fit(X)
    np.testing.assert_allclose(estimator.explained_variance_, sp.load(state).variances * 120 / 119)
    for call in (
        lambda: sp.update(state, path),
        lambda: sp.merge([state, sp.accumulate(X)]),
        lambda: sp.pca(state, 1),
        lambda: estimator.partial_fit(X),
    ):
        with pytest.raises(sp.StreamPCAError, match='Refit it with solver="scatter"'):
            call()


@pytest.mark.parametrize("solver", WIDE_SOLVERS)
def test_peak_memory_is_within_budget(tmp_path, solver, monkeypatch):
    monkeypatch.undo()
    path = write_zarr(
        tmp_path / "x.zarr",
        create_rows_with_spectrum(0.5 ** np.arange(20), 600, 20_000),
        (20, 20_000),
        compressors=None,
    )
    assert measure_peak_bytes(lambda: sp.pca(path, 2, solver=solver, memory="190MB")) < 190e6


def test_gram_rejects_rows_that_change_order_between_passes():
    rng = np.random.default_rng(0)

    def permute_last_block(block, block_id=None):
        return rng.permutation(block) if block_id[0] == 7 else block

    rows = da.from_array(X, (15, -1)).map_blocks(permute_last_block, meta=X[:0])
    with pytest.raises(sp.StreamPCAError, match="changed order"):
        sp.pca(rows, 3, solver="gram")
