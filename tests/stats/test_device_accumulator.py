"""`Accumulator` on the path that never waits for its device."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.backends.gpu.libraries import TorchBackend
from streampca.batches.devices import is_on_device, to_host
from streampca.stats import accumulator as accumulator_module
from streampca.stats import batch_parsing
from streampca.stats.scatter import device_reducer
from tests.backends.devices import GPU_LIBRARIES, HAS_GPU, copy_to_library, requires_gpu, torch
from tests.helpers import assert_moments_match, create_rows

X = create_rows(900, 7, 1e9)


@pytest.fixture(params=GPU_LIBRARIES if HAS_GPU else ["torch"])
def to_device(request, monkeypatch):
    """Treats CPU tensors as asynchronous too, and makes blocks short enough to be merged."""
    for module in accumulator_module, batch_parsing:
        monkeypatch.setattr(module, "is_asynchronous", is_on_device)
    monkeypatch.setattr(device_reducer, "_MAX_STAGED_VALUES", 2000)
    monkeypatch.setattr(device_reducer, "_MAX_BLOCK_ROWS", 400)
    return partial(copy_to_library, request.param)


def update_in_batches(accumulator, rows, weights=None, batch_rows=50):
    for start in range(0, len(rows), batch_rows):
        batch = slice(start, start + batch_rows)
        accumulator.update(rows[batch], None if weights is None else weights[batch])
    return accumulator


@pytest.mark.parametrize(
    ("dtype", "offset"),
    [("f8", 1e12), ("f4", 1e4), ("f2", 9), ("u1", 99), ("i8", 2.0**60), ("u8", 2.0**63), ("?", 0)],
)
@pytest.mark.parametrize("batch_rows", [1, 50, 900])
def test_every_dtype_is_accumulated_exactly(to_device, dtype, offset, batch_rows):
    values = create_rows(900, 7, offset)
    x = (values > 0 if dtype == "?" else values).astype(dtype)
    x[:, 2] = x[0, 2]
    if dtype in ("i8", "u8"):
        x += np.arange(900, dtype=dtype)[:, None] % 5 * (np.arange(7) != 2) + np.array(1, dtype)
    moments = update_in_batches(sp.Accumulator(), to_device(x), None, batch_rows).moments
    assert_moments_match(moments, x)
    assert moments.variance()[2] == 0


@pytest.mark.parametrize("feature_count", [1, 130, 1100])
def test_every_kernel_gives_the_host_result(to_device, feature_count):
    x, weights = create_rows(300, feature_count, 1e6), np.arange(300) % 4 / 3
    actual = update_in_batches(sp.Accumulator(), to_device(x), to_device(weights), 150).moments
    expected = sp.accumulate(x, weights=weights)
    assert_allclose(actual.covariance(), expected.covariance(), rtol=0, atol=5e-14)
    assert_allclose(actual.mean, expected.mean, rtol=3e-16)


@pytest.mark.parametrize("outlier_row", [0, 450])
def test_an_outlier_is_a_poor_center_but_costs_no_digits(to_device, outlier_row):
    x = X.copy()
    x[outlier_row] = 1e13
    assert_moments_match(sp.Accumulator().update(to_device(x)), x)


def test_rare_large_activations_cost_no_digits(to_device, monkeypatch):
    monkeypatch.setattr(device_reducer, "_MAX_BLOCK_ROWS", 4000)
    x = np.random.default_rng(0).uniform(-0.17, -0.13, (4000, 1100)).astype("f4")
    x[:3] = np.random.default_rng(1).random((3, 1100))
    variance = sp.Accumulator().update(to_device(x)).moments.variance()
    assert_allclose(variance, x.astype(np.longdouble).var(axis=0), rtol=1e-14)


def test_weights_may_be_on_the_host_or_the_device_or_absent(to_device):
    weights, rows = np.r_[np.arange(600) % 3 * 1e-3, np.ones(300)], to_device(X)
    accumulator = sp.Accumulator().update(rows[:10], np.zeros(10))
    update_in_batches(accumulator, rows[10:300], weights[10:300])
    update_in_batches(accumulator, rows[300:600], to_device(weights[300:600]))
    update_in_batches(accumulator, rows[600:])
    assert_moments_match(accumulator, X, np.r_[np.zeros(10), weights[10:]])


@pytest.mark.parametrize(
    "options",
    [
        {"half_life": 70},
        {"half_life": 70, "missing": "drop"},
        {"preprocess": ["normalize_total", "log1p", "l2"]},
        {"window": 100},
        {"missing": "mean"},
        {"missing": "drop_columns"},
        {"mask": True},
    ],
)
def test_options_give_the_host_result_with_batches_from_both(to_device, options):
    x = create_rows(900, 7, 20)
    if "missing" in options:
        x[880, 3] = np.nan
    mixed = sp.Accumulator(**options)
    for index, rows in enumerate(np.split(x, 3)):
        update_in_batches(mixed, rows if index == 1 else to_device(rows))
    expected = update_in_batches(sp.Accumulator(**options), x).moments
    assert (mixed.count, mixed.moments.dropped) == (expected.count, expected.dropped)
    tolerance = 1e-13 * np.nanmax(expected.variance())
    assert_allclose(mixed.moments.covariance(), expected.covariance(), rtol=0, atol=tolerance)
    assert_allclose(mixed.moments.mean, expected.mean, rtol=1e-14)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e200])
def test_invalid_rows_raise_once_at_the_next_read_and_lose_no_other_row(to_device, value):
    x, invalid = X.copy(), [367, 368, *range(500, 850)]
    x[invalid, 3] = value
    accumulator = update_in_batches(sp.Accumulator(), to_device(x))
    assert repr(accumulator) == "Accumulator(count=548, n_features=7)"
    with pytest.raises(sp.StreamPCAError, match=r"Batch 7 .* has NaN, infinity.* at row 17\."):
        _ = accumulator.moments
    assert accumulator.moments.dropped == len(invalid)
    assert_moments_match(accumulator, np.delete(X, invalid, axis=0))
    with pytest.raises(sp.StreamPCAError, match=r"Batch 18 .* at row 1\."):
        sp.pca(accumulator.update(to_device(x[366:368])))
    dropping = update_in_batches(sp.Accumulator(missing="drop"), to_device(x))
    assert_moments_match(dropping, np.delete(X, invalid, axis=0))
    assert dropping.moments.dropped == len(invalid)


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_an_invalid_weight_raises_even_when_rows_may_be_dropped(to_device, weight):
    weights = np.ones(900)
    weights[123] = weight
    accumulator = sp.Accumulator(missing="drop")
    update_in_batches(accumulator, to_device(X), to_device(weights))
    with pytest.raises(sp.StreamPCAError, match=r"Batch 2 .* a weight .* at row 23\."):
        _ = accumulator.count
    assert_moments_match(accumulator, np.delete(X, 123, axis=0))


def test_a_cpu_tensor_raises_at_once():
    with pytest.raises(sp.StreamPCAError, match="NaN at row 1, column 0"):
        sp.Accumulator().update(torch.tensor([[1.0], [np.nan]]))


def test_a_batch_may_be_overwritten_and_a_snapshot_never_is(to_device):
    accumulator, buffer, snapshots = sp.Accumulator(), to_device(X[:100]), []
    for rows in np.split(X, 9):
        buffer[...] = to_device(rows)
        snapshots.append(accumulator.update(buffer).update(buffer[:0]).moments)
    for index, snapshot in enumerate(snapshots):
        assert_moments_match(snapshot, X[: 100 * (index + 1)])


def test_the_matrix_stays_on_the_device_until_numpy_needs_it(to_device, tmp_path):
    first, second = (sp.Accumulator().update(to_device(x)).moments for x in np.split(X, 2))
    total = first + second
    model = sp.pca(total, 2, standardize=True)
    covariance = total.covariance(ddof=1, on_device=True)
    assert type(covariance) is type(to_device(X))
    assert not any("scatter_lower" in vars(m.scatter_state) for m in (first, second, total))
    assert_allclose(to_host(covariance), total.covariance(ddof=1), rtol=4e-16)
    assert_allclose(model.components, sp.pca(X, 2, standardize=True).components, atol=1e-12)
    sp.save(total, tmp_path / "m.npz")
    for restored in pickle.loads(pickle.dumps(total)), sp.load(tmp_path / "m.npz"):
        assert type(restored.scatter_state.matrix) is np.ndarray
        assert_array_equal(restored.covariance(), total.covariance())
    assert_moments_match(sp.accumulate(X[:450]) + second, X)
    assert_moments_match(sp.Accumulator.from_moments(first).update(to_device(X[450:])), X)


def test_padding_is_left_out_whatever_it_holds(to_device):
    hidden, mask = X.reshape(30, 30, 7).copy(), np.tri(30, dtype=np.int64)
    hidden[mask == 0] = np.nan
    accumulator = sp.Accumulator(sample_dims=(0, 1))
    update_in_batches(accumulator, to_device(hidden), to_device(mask), 4)
    assert_moments_match(accumulator, hidden[mask == 1])
    assert accumulator.moments.dropped == 0


def test_accumulators_divide_the_staging_memory(to_device, monkeypatch):
    monkeypatch.setattr(device_reducer, "_SHARED_STAGED_VALUES", 12_000)
    accumulators, rows = [sp.Accumulator() for _ in range(24)], to_device(X)
    for start in range(0, 300, 10):
        for accumulator in accumulators:
            accumulator.update(rows[start : start + 10])
        reducers = [r for each in accumulators for r in each._device_reducers.values()]
        assert sum(len(batch) * 7 for r in reducers for batch, _ in r._queue) <= 12_000
    assert_moments_match(accumulators[-1], X[:300])


class NoBlockingCopies(torch.overrides.TorchFunctionMode):
    """Fails on a copy from the host that would wait for a GPU, which the meta device allows."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.to):
            is_upload = result.is_meta and not getattr(args[0], "is_meta", False)
            assert not is_upload or kwargs.get("non_blocking")
        return result


@pytest.mark.parametrize("feature_count", [5, 1100])
@pytest.mark.parametrize(
    "options",
    [{}, {"missing": "drop", "half_life": 9}, {"precision": "single"}, {"preprocess": "l2"}],
)
def test_update_reads_no_value_back(monkeypatch, feature_count, options):
    """A meta tensor has no values, so reading one raises."""
    monkeypatch.setattr(device_reducer, "_MAX_STAGED_VALUES", 100 * feature_count)
    accumulator = sp.Accumulator(sample_dims=(0, 1), **options)
    with NoBlockingCopies():
        for token_count in 3, 3, 40, 9, 9, 9:
            hidden = torch.empty(4, token_count, feature_count, dtype=torch.bfloat16, device="meta")
            accumulator.update(hidden).update(hidden, hidden[..., 0] > 0)
            accumulator.update(hidden, np.ones((4, token_count)))
    (reducer,) = accumulator._device_reducers.values()
    assert reducer._tree.get_total().state.matrix.is_meta
    with pytest.raises(sp.StreamPCAError, match="device=meta has no values"):
        _ = accumulator.moments


def test_state_made_in_inference_mode_continues_outside_it(to_device):
    accumulator = sp.Accumulator()
    with torch.inference_mode():
        assert update_in_batches(accumulator, to_device(X[:450])).count == 450
    assert_moments_match(update_in_batches(accumulator, to_device(X[450:])), X)


def test_a_matrix_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(TorchBackend, "get_free_bytes", lambda self: 10**9)
    with pytest.raises(MemoryError, match=r"n_features=20000 needs 8.\d+ GB on meta, but 1 GB"):
        sp.Accumulator().update(torch.empty(8, 20_000, device="meta"))


@requires_gpu
@pytest.mark.parametrize("feature_count", [16, 768, 2048])
def test_update_never_synchronizes_on_a_gpu(feature_count):
    hidden = torch.randn(8, 1024, feature_count, device="cuda", dtype=torch.bfloat16)
    mask, accumulator = hidden[..., 0] > 0, sp.Accumulator(sample_dims=(0, 1), half_life=1e5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2**27 // hidden.numel()):
            accumulator.update(hidden, mask).update(hidden, np.ones((8, 1024)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert accumulator.count == 2**27 // hidden.numel() * (8192 + int(mask.sum()))
