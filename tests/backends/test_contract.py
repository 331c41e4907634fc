"""The `Backend` contract, which every implementation must pass."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.backends.base import Backend, RowCenter, ScatterSums
from streampca.backends.gpu.libraries import CuPyBackend
from streampca.backends.selection import select_backend
from streampca.batches.devices import to_host
from tests.backends.toy_backend import ToyBackend
from tests.helpers import assert_moments_match, create_rows, write_zarr


@pytest.fixture(params=["cpu", "torch:cpu", "torch:cuda", "cupy:cuda:0", "toy"])
def backend(request):
    library, _, device_name = request.param.partition(":")
    if library == "cupy":
        pytest.importorskip("cupy")
        return CuPyBackend(device_name)
    if library != "torch":
        return ToyBackend() if library == "toy" else select_backend("cpu")
    torch = pytest.importorskip("torch")
    if device_name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return select_backend(torch.device(device_name))


def compute_sums(backend, batches, center, weights=None, *, diagonal=False, single=False):
    """Add each batch, with the same ``weights``, to one `ScatterSums`, and copy it to the host."""
    sums = None
    for rows in batches:
        with backend.transfer(rows) as block:
            sums = sums or ScatterSums(
                backend.allocate_zeros(center.shape * (1 if diagonal else 2)),
                backend.allocate_zeros(center.shape),
            )
            backend.add_scatter(sums, block, center, weights, single=single, check_cancelled=None)
            assert_array_equal(to_host(block), rows, "the block was modified")
            scatter_lower, residual_sum = map(to_host, sums)
    return scatter_lower if diagonal else np.tril(scatter_lower), residual_sum


def project_rows(backend, rows, center, matrix):
    scores = np.empty((len(rows), matrix.shape[1]))
    with backend.transfer(rows) as block, np.errstate(invalid="ignore"):
        is_finite = backend.project(block, center, matrix, scores)
        assert_array_equal(to_host(block), rows, "the block was modified")
    return scores, is_finite


def test_backend_is_a_picklable_device_option(backend):
    assert isinstance(backend, Backend)
    assert select_backend(backend) is backend
    assert type(pickle.loads(pickle.dumps(backend))) is type(backend)


@pytest.mark.parametrize("shape", [(3,), (200, 200)])
def test_allocate_zeros_returns_new_float64_arrays(backend, shape):
    first, second = backend.allocate_zeros(shape), backend.allocate_zeros(shape)
    first += 1
    assert_array_equal(to_host(second), np.zeros(shape), strict=True)


@pytest.mark.parametrize(
    ("dtype", "offset", "order"),
    [("f8", 1e12, "C"), (">f4", 1e3, "F"), ("i2", 99, "C"), ("u1", 99, "F"), ("?", 0, "C")],
)
@pytest.mark.parametrize("feature_count", [1, 7, 170])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", ["double", "single", "diagonal"])
def test_add_scatter_adds_centered_sums(
    backend, dtype, offset, order, feature_count, weighted, mode
):
    values = create_rows(600, feature_count, offset)
    rows = np.array(values > 0 if dtype == "?" else values, dtype, order=order)
    center = np.full(feature_count, offset + 0.25)
    weights = np.arange(300) % 4 / 3 if weighted else None
    options = {"diagonal": mode == "diagonal", "single": mode == "single"}
    scatter_lower, residual_sum = compute_sums(
        backend, np.split(rows, 2), center, weights, **options
    )
    centered = rows.astype("f8") - center
    scaled = centered.T * (np.tile(weights, 2) if weighted else 1)
    expected = np.tril(scaled @ centered)
    tolerance = (3e-5 if mode == "single" else 1e-14) * expected.max()
    expected = expected.diagonal() if mode == "diagonal" else expected
    assert_allclose(scatter_lower, expected, rtol=0, atol=tolerance)
    assert_allclose(residual_sum, scaled.sum(axis=1), rtol=0, atol=1e-11)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_add_scatter_propagates_non_finite_values(backend, value):
    rows = create_rows(300, 4)
    rows[17, 2] = value
    with np.errstate(invalid="ignore"):
        scatter_lower, _ = compute_sums(backend, [rows], np.full(4, 1e3))
    assert np.isfinite(scatter_lower.diagonal()).tolist() == [True, True, False, True]


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_sums_about_a_planned_exact_center_are_exact(backend, dtype):
    rows = np.random.default_rng(0).choice([0, 127, 128, 255], (3000, 170)).astype(dtype)
    with backend.transfer(rows) as block:
        plan = backend.plan_block(block, weighted=False, diagonal=False)
        assert backend.plan_block(block, weighted=True, diagonal=False).exact_center is None
    assert plan.max_column_count > 0
    if plan.exact_center is not None:
        centered = rows - np.full(170, plan.exact_center)
        scatter_lower, residual_sum = compute_sums(
            backend, np.split(rows, 2), np.full(170, plan.exact_center), single=True
        )
        assert_array_equal(scatter_lower, np.tril(centered.T @ centered))
        assert_array_equal(residual_sum, centered.sum(axis=0))


@pytest.mark.parametrize("imputes", [False, True])
def test_project_centers_masks_and_fills(backend, imputes):
    rows, rng = create_rows(700, 5, 1e12), np.random.default_rng(0)
    origin, offset, matrix = np.full(5, 1e12), rng.random(5) * 1e-4, rng.random((5, 3))
    fill = rng.random(5) if imputes else None
    center = RowCenter(origin, offset, np.arange(5) == 1, fill)
    centered = rows - origin
    rows[:, 1], centered[:, 1] = np.nan, 0
    assert project_rows(backend, rows, center, matrix)[1]
    rows[40, 3], centered[40, 3] = np.nan, fill[3] if imputes else np.nan
    scores, is_finite = project_rows(backend, rows, center, matrix)
    assert is_finite == imputes
    assert_allclose(scores, (centered - offset) @ matrix, rtol=0, atol=1e-13)


def test_solve_eigenproblem_returns_leading_pairs(backend):
    basis = np.linalg.qr(np.random.default_rng(0).standard_normal((6, 6)))[0]
    matrix = basis * [9, 5, 2, 0, 0, 0] @ basis.T
    with backend.transfer(np.tril(matrix)) as scatter_lower:
        values, vectors = backend.solve_eigenproblem(scatter_lower, 4, max_rank=3, single=False)
    assert_allclose(values, [9, 5, 2, 0], rtol=1e-13)
    assert_allclose(vectors @ matrix, values[:, np.newaxis] * vectors, atol=1e-13)
    assert_allclose(vectors @ vectors.T, np.eye(4), atol=1e-13)
    assert_array_equal(vectors.max(axis=1), np.abs(vectors).max(axis=1))


def test_backend_works_as_the_device_option(backend, tmp_path):
    x = create_rows(3000, 7, 1e9)
    path = write_zarr(tmp_path / "x.zarr", x, (500, 4))
    model = sp.pca(path, 2, device=backend, workers=2)
    assert_moments_match(model, x)
    assert_allclose(model.transform(path, device=backend), model.transform(x), atol=1e-12)
    x[40, 3] = np.nan
    for call in sp.accumulate, model.transform:
        with pytest.raises(sp.StreamPCAError, match="NaN at row 40, column 3"):
            call(x, device=backend)


def test_custom_backend_processes_every_row():
    row_counts = []

    class CountingBackend(ToyBackend):
        def add_scatter(self, sums, block, *args, **options):
            row_counts.append(len(block))
            super().add_scatter(sums, block, *args, **options)

        def project(self, block, *args):
            row_counts.append(len(block))
            return super().project(block, *args)

    x = create_rows(3000)
    model = sp.pca(sp.accumulate(x, device=CountingBackend()), 2)
    assert sum(row_counts) == 3000
    model.transform(x, device=CountingBackend())
    assert sum(row_counts) == 2 * 3000


def test_backend_class_is_rejected_as_a_device():
    with pytest.raises(sp.StreamPCAError, match=r"device must be .* Backend instance"):
        sp.accumulate(create_rows(), device=ToyBackend)


def test_an_incomplete_backend_is_told_what_it_lacks(monkeypatch):
    monkeypatch.delattr(ToyBackend, "project")
    incomplete = type("Incomplete", (ToyBackend,), {})()
    with pytest.raises(sp.StreamPCAError, match="It lacks project"):
        select_backend(incomplete)
