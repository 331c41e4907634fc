"""Whole jobs with a device backend: the solvers, the memory check and a cluster."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import streampca as sp
from streampca.backends.gpu.backend import DeviceBackend
from streampca.backends.gpu.libraries import CuPyBackend, TorchBackend
from streampca.backends.gpu.matrix import DeviceMatrix
from streampca.batches.devices import to_host
from streampca.execution.executors import threads
from streampca.stats.scatter.statistic import ScatterStatistic
from tests.backends.devices import GPU_LIBRARIES, HAS_GPU, copy_to_library
from tests.helpers import assert_moments_match, create_rows, open_counting_array, write_zarr


@pytest.fixture(params=GPU_LIBRARIES if HAS_GPU else ["torch"])
def backend(request):
    backend_class = TorchBackend if request.param == "torch" else CuPyBackend
    return backend_class("cuda:0" if HAS_GPU else "cpu")


def create_decaying_rows(row_count, feature_count):
    rng = np.random.default_rng(0)
    return rng.standard_normal((row_count, feature_count)) / np.arange(1, feature_count + 1) + 1e3


@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.parametrize("is_resident", [False, True])
def test_wide_products_run_on_the_device(backend, solver, is_resident, tmp_path, monkeypatch):
    x, value_counts, iterate_tiles = create_decaying_rows(90, 300), [], DeviceBackend.iterate_tiles
    x[7, 5] = np.nan
    options = {"solver": solver, "missing": "drop", "weights": np.arange(90) % 3, "workers": 2}
    expected = sp.pca(x, 4, **options)

    def record_tiles(self, block, center):
        value_counts.append(block.shape[0] * block.shape[1])
        return iterate_tiles(self, block, center)

    monkeypatch.setattr(DeviceBackend, "iterate_tiles", record_tiles)
    if is_resident:
        model = sp.pca(copy_to_library(backend.library, x), 4, **options)
    else:
        model = sp.pca(write_zarr(tmp_path / "x.zarr", x, (20, 300)), 4, device=backend, **options)
    assert sum(value_counts) >= 2 * 89 * 300
    assert_allclose(model.variances, expected.variances, rtol=1e-11)
    assert_allclose(model.components, expected.components, atol=1e-8)


@pytest.mark.parametrize("count", [2, None])
@pytest.mark.parametrize("options", [{}, {"center": False, "standardize": True, "ddof": 1}])
def test_the_eigensolver_runs_on_the_device(backend, count, options, monkeypatch):
    x = create_decaying_rows(900, 320) - 1e3 if count else create_rows(900, 20, 1)
    x[:, 3], x[:, 8] = 0, np.nan
    expected = sp.pca(x, count or 18, **options)
    monkeypatch.delattr(DeviceMatrix, "to_host")
    model = sp.pca(copy_to_library(backend.library, x), count or 18, **options)
    assert_allclose(model.variances, expected.variances, rtol=1e-12)
    assert_allclose(model.components, expected.components, atol=1e-9)


def test_small_eigenvalues_keep_their_relative_accuracy(backend):
    x = create_rows(500, 6, 0) * np.logspace(-6, 6, 6)
    moments, expected = sp.accumulate(copy_to_library(backend.library, x)), sp.accumulate(x)
    assert_allclose(sp.pca(moments).variances, sp.pca(expected).variances, rtol=1e-12)
    assert_allclose(moments.whitening_matrix("pca"), expected.whitening_matrix("pca"), rtol=1e-7)
    shrunk = to_host(moments.covariance(shrinkage=0.5, on_device=True))
    assert_allclose(shrunk, expected.covariance(shrinkage=0.5), rtol=1e-12)


def test_device_memory_limits_the_workers_or_refuses_before_reading(tmp_path, monkeypatch):
    class SmallGPU(TorchBackend):
        free_bytes = 0

        def get_free_bytes(self):
            return self.free_bytes

    monkeypatch.setattr(ScatterStatistic, "_uses_gpu", lambda self, shape: True)
    worker_counts, create_partitioning = [], threads.create_partitioning

    def record_sizing(sizing, **options):
        worker_counts.append(sizing.worker_count)
        return create_partitioning(sizing, **options)

    monkeypatch.setattr(threads, "create_partitioning", record_sizing)
    x = create_rows(4000, 50)
    array, reads = open_counting_array(write_zarr(tmp_path / "x.zarr", x, (500, 50)))
    SmallGPU.free_bytes = 10**6
    with pytest.raises(MemoryError, match=r"needs [\d.]+ MB on cpu, but 1 MB is free"):
        sp.accumulate(array, device=SmallGPU("cpu"))
    assert not reads
    for SmallGPU.free_bytes in 20 * 10**6, 10**9:
        assert_moments_match(sp.accumulate(array, device=SmallGPU("cpu"), workers=4), x)
    assert worker_counts == [1, 4]


def test_workers_of_a_cluster_use_their_device(backend, client, tmp_path):
    x = create_rows(4000, 7, 1e9)
    path = write_zarr(tmp_path / "x.zarr", x, (500, 7))
    assert_moments_match(sp.pca(path, 2, device=backend, client=client), x)
