"""The Triton kernels: on a GPU, or else in a child process under Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.backends.base import ScatterSums
from streampca.backends.gpu import fused
from streampca.batches.devices import to_host
from tests.backends.devices import HAS_GPU, copy_to_library, torch
from tests.helpers import assert_moments_match, create_rows

CAN_LAUNCH = HAS_GPU or os.environ.get("TRITON_INTERPRET") == "1"
requires_launch = pytest.mark.skipif(not CAN_LAUNCH, reason="runs in the child process")
# The interpreter computes with NumPy, which warns about the NaN in excluded rows.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.skipif(CAN_LAUNCH, reason="the kernels run in this process")
def test_kernels_pass_under_the_interpreter():
    pytest.importorskip("triton")
    # Triton chooses between its compiler and its interpreter when it is imported.
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert " passed, 1 skipped" in result.stdout


@requires_launch
@pytest.mark.parametrize(
    ("dtype", "shape", "layout", "weighted"),
    [
        ("float64", (2100, 5), "C", False),
        ("float64", (130, 70), "F", True),
        ("float32", (100, 140), "strided", False),
        ("bfloat16", (2100, 24), "C", True),
        ("float16", (1, 1), "C", False),
        ("uint8", (70, 33), "C", True),
    ],
)
def test_kernels_match_numpy(dtype, shape, layout, weighted):
    (row_count, feature_count), offset = shape, 1e9 if dtype == "float64" else 20
    block = copy_to_library("torch", create_rows(*shape, offset)).to(getattr(torch, dtype))
    if layout != "C":
        block = block.T.contiguous().T if layout == "F" else block.repeat(2, 2)[::2, :feature_count]
    weights = np.arange(row_count) % 4 - 1.0 if weighted else np.ones(row_count)
    centered = np.where(weights[:, None] < 0, 0, to_host(block).astype("f8") - offset)
    expected, residual_sum = (centered.T * weights) @ centered, weights @ centered
    if weighted and block.is_floating_point():
        block[0, -1] = np.nan
    center = copy_to_library("torch", np.full(feature_count, float(offset)))
    device_weights = copy_to_library("torch", weights) if weighted else None
    assert fused.supports_triton(block)

    sums = ScatterSums(center.new_ones(feature_count, feature_count), torch.ones_like(center))
    fused.add_fused_scatter(sums, block, center, device_weights)
    tolerance = 1e-14 * max(1, expected.max())
    assert_allclose(np.tril(to_host(sums[0]) - 1), np.tril(expected), rtol=0, atol=tolerance)
    assert_allclose(to_host(sums[1]) - 1, residual_sum, rtol=0, atol=tolerance)

    tile, scale = block.new_empty(shape, dtype=torch.float32), torch.full_like(center, 0.25)
    column_sums = to_host(fused.center_rows(block, center, device_weights, scale, tile))
    assert_allclose(column_sums, [residual_sum, expected.diagonal()], rtol=0, atol=tolerance)
    assert_allclose(to_host(tile), centered * np.sqrt(abs(weights))[:, None] / 4, rtol=1e-7)


@requires_launch
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("feature_count", [3, 600])
def test_invalid_rows_are_found(dtype, feature_count):
    x = np.ones((9, feature_count))
    x[[1, 4, 5, 8], [0, 2, -1, -1]] = np.nan, np.inf, -np.inf, 1e141
    x[7, 1] = min(1e140, torch.finfo(getattr(torch, dtype)).max)
    is_valid = fused.find_valid_rows(copy_to_library("torch", x).to(getattr(torch, dtype)))
    assert_array_equal(np.flatnonzero(~to_host(is_valid)), [1, 4, 5, 8])


@requires_launch
def test_the_backend_uses_the_fused_kernel(monkeypatch):
    x, row_counts, add_fused_scatter = create_rows(300, 20, 1e9), [], fused.add_fused_scatter
    rows = copy_to_library("torch", x)
    assert fused.supports_triton(rows)

    def record_call(sums, block, *args):
        row_counts.append(len(block))
        add_fused_scatter(sums, block, *args)

    monkeypatch.setattr(fused, "add_fused_scatter", record_call)
    assert_moments_match(sp.accumulate(rows), x)
    assert row_counts == [300]
