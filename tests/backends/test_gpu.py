"""The array API path: on PyTorch's CPU build, and on a GPU if there is one."""

import numpy as np
import pytest

import streampca as sp
from streampca.backends.gpu.libraries import TorchBackend
from streampca.batches import devices
from tests.helpers import assert_moments_match, create_rows, write_zarr

torch = pytest.importorskip("torch")
X = create_rows(3000, 7, 1e9)


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    return torch.device(request.param)


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [
        ("float64", 1e12),
        ("float32", 1e4),
        ("bfloat16", 9),
        ("float16", 9),
        ("float8_e4m3fn", 9),
        ("uint8", 99),
        ("int64", 2.0**60),
        ("bool", 0),
    ],
)
@pytest.mark.parametrize("feature_count", [1, 7, 200])
def test_every_dtype_is_accumulated_exactly(device, dtype, offset, feature_count):
    rows = torch.tensor(create_rows(700, feature_count, offset), device=device).to(
        getattr(torch, dtype)
    )
    if dtype == "int64":
        rows += torch.arange(700, device=device)[:, None] % 5
    host, weights = devices.to_host(rows), np.arange(700) % 3
    accumulator = sp.Accumulator()
    for batch in rows.split(90):
        accumulator.update(batch)
    assert_moments_match(accumulator, host)
    assert_moments_match(sp.accumulate(iter(rows.split(300))), host)
    assert_moments_match(
        sp.accumulate(rows, weights=torch.tensor(weights, device=device)), host, weights
    )


def test_wide_tiles_are_multiplied_in_panels(device):
    x = create_rows(300, 1100)
    np.testing.assert_allclose(
        sp.accumulate(torch.tensor(x, device=device)).covariance(),
        sp.accumulate(x).covariance(),
        atol=1e-13,
    )


def test_rows_are_never_copied_to_the_host(device, monkeypatch):
    rows, copied_sizes, numpy = (
        torch.tensor(X, device=device, requires_grad=True),
        [],
        torch.Tensor.numpy,
    )
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda self: copied_sizes.append(self.numel()) or numpy(self)
    )
    model = sp.pca(rows, 2, columns=[5, 0, 2], rows=slice(None, None, 2))
    scores = model.transform(rows)
    accumulated = sp.Accumulator().update(rows).update(rows[0]).moments
    estimated = sp.StreamingPCA(2).partial_fit(rows).fit(rows).transform(rows[0:9])
    assert 0 < max(copied_sizes) <= 7 * 7
    assert (scores.device.type, estimated.device.type) == (device.type, device.type)
    assert_moments_match(model, X[::2][:, [5, 0, 2]])
    assert_moments_match(accumulated, np.r_[X, X[:1]])
    np.testing.assert_allclose(devices.to_host(scores), model.transform(X), atol=1e-13)
    np.testing.assert_allclose(
        devices.to_host(model.transform(rows[7])), model.transform(X[7]), atol=1e-13
    )
    restored = model.inverse_transform(scores)
    assert restored.device.type == device.type
    np.testing.assert_allclose(
        devices.to_host(restored), model.inverse_transform(model.transform(X)), rtol=1e-15
    )


def test_autocast_does_not_reduce_single_precision(device):
    x = create_rows(3000, 70, 100, dtype="f4")
    rows = torch.tensor(x, device=device)
    single = sp.accumulate(rows, precision="single").covariance()
    np.testing.assert_allclose(single, sp.accumulate(x).covariance(), atol=3e-5)
    with torch.autocast(device.type, torch.bfloat16):
        np.testing.assert_array_equal(sp.accumulate(rows, precision="single").covariance(), single)


def test_single_precision_uses_float64_rather_than_tf32(device):
    x = create_rows(3000, 70, 100, dtype="f4")
    torch.set_float32_matmul_precision("high")
    try:
        assert_moments_match(sp.accumulate(torch.tensor(x, device=device), precision="single"), x)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("feature_count", [4, 1100])
def test_single_precision_has_the_range_of_float64(device, feature_count):
    x = create_rows(600, feature_count, 0) * np.resize([1e-30, 1, 1e30, 0], feature_count)
    rows, expected = torch.tensor(x, device=device), sp.accumulate(x)
    for moments in (
        sp.accumulate(rows, precision="single"),
        sp.Accumulator(precision="single").update(rows).moments,
    ):
        np.testing.assert_allclose(moments.variance(), expected.variance(), rtol=3e-6)
        np.testing.assert_allclose(moments.correlation(), expected.correlation(), atol=3e-6)


@pytest.mark.parametrize("dtype", [">f8", "i2", "u2"])
def test_a_store_is_streamed_to_the_device(device, tmp_path, monkeypatch, dtype):
    x, row_counts, transfer = create_rows(3000, 7, 99).astype(dtype), [], TorchBackend.transfer
    monkeypatch.setattr(
        TorchBackend,
        "transfer",
        lambda self, block: row_counts.append(len(block)) or transfer(self, block),
    )
    path = write_zarr(tmp_path / "x.zarr", x, (500, 4), zarr_format=2)
    model = sp.pca(path, 2, device=device, workers=2)
    assert_moments_match(model, x)
    np.testing.assert_allclose(model.transform(path, device=device), model.transform(x), atol=1e-12)
    # The eigensolver transfers the matrix as well.
    assert sum(row_counts) == 2 * 3000 + 7


def test_missing_and_invalid_values_behave_as_on_the_host(device):
    x = X.copy()
    x[:, 1] = x[40, 3] = np.nan
    rows = torch.tensor(x, device=device)
    with pytest.raises(sp.StreamPCAError, match="NaN at row 40, column 3"):
        sp.accumulate(rows)
    with pytest.raises(sp.StreamPCAError, match="NaN at row 40, column 3"):
        sp.pca(rows[:40]).transform(rows)
    for options in (
        {"missing": "drop"},
        {"missing": "mean", "preprocess": "log1p"},
        {"missing": "mean", "solver": "gram"},
        {"missing": "drop", "solver": "krylov"},
    ):
        model, expected = (sp.pca(data, 2, **options) for data in (rows, x))
        np.testing.assert_allclose(
            devices.to_host(model.transform(rows)), expected.transform(x), atol=1e-11
        )
    with pytest.raises(sp.StreamPCAError, match="Complex"):
        sp.accumulate(rows * 1j)


@pytest.mark.parametrize("name", ["cuda:99", "tpu"])
def test_unavailable_device_is_rejected(tmp_path, name):
    model = sp.pca(X, 2)
    for call in (
        sp.accumulate,
        model.transform,
        lambda x, **options: sp.pca(x, solver="gram", **options),
        model.monitor,
    ):
        with pytest.raises(sp.StreamPCAError, match=r"not available: torch finds|device must be"):
            call(X, device=name)


def test_data_loader_batches_are_unwrapped():
    rows, data = torch.tensor(X), torch.utils.data
    loader = data.DataLoader(data.TensorDataset(rows), batch_size=100)
    assert_moments_match(sp.accumulate(loader), X)
    assert_moments_match(sp.Accumulator().update(next(iter(loader))), X[:100])
    with pytest.raises(sp.StreamPCAError, match="list of 2 tensors"):
        sp.accumulate(data.DataLoader(data.TensorDataset(rows, rows), batch_size=100))
