"""The GPU backend in float64, beside the float32 code that PyTorch users write."""

import time
from functools import partial

import numpy as np

import streampca as sp
from benchmarks.measurement import compute_geometric_mean, print_table

_RESIDENT_SHAPES = (
    (32_000_000, 16),
    (8_000_000, 128),
    (2_000_000, 768),
    (2**18, 4096),
    (2**15, 14336),
)
# The batch count, and each batch's shape.
_BATCH_SHAPES = (400, 256, 768), (64, 2048, 4096), (16, 2048, 14336)
_STREAMED_SHAPES = (32_000_000, 16), (4_000_000, 128), (2**19, 1024)
# The error is measured on this many columns, which are spread over the matrix.
_CHECKED_COLUMNS = 16


def run_gpu(directory, scale, peers):
    """Milliseconds until the result is complete on the GPU, and its largest error in σᵢσⱼ."""
    try:
        import torch
    except ImportError:
        torch = None
    if not (torch and torch.cuda.is_available()):
        print("\nSkipped: PyTorch finds no CUDA device.")
        return
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    ratios = []
    header = ["float32 data", "`accumulate`", "`Accumulator`", "single", "`torch.cov`", "speedup"]
    print_table(header, _compare_resident(torch, scale, ratios))
    print(f"\nGeometric mean of the speedups: {compute_geometric_mean(ratios):.2f}×")
    header = ["bfloat16 batches", "`Accumulator`", "float32 `addmm_` loop", "speedup"]
    print_table(header, _compare_batches(torch, scale))
    header = ["float32 on the host", '`device="cuda"`', "pinned copy", "share of its bandwidth"]
    print_table(header, _compare_streaming(torch, scale))


def _compare_resident(torch, scale, ratios):
    for row_count, feature_count in _RESIDENT_SHAPES:
        x = torch.randn(max(2, int(row_count * scale)), feature_count, device="cuda").add_(3)
        calls = (
            partial(sp.accumulate, x),
            lambda x=x: sp.Accumulator().update(x).moments,
            partial(sp.accumulate, x, precision="single"),
            partial(torch.cov, x.T, correction=0),
        )
        times, entries = _measure_calls(torch, calls, x)
        ratios.append(times[-1] / times[0])
        yield [f"{len(x):,} × {feature_count:,}", *entries, f"{ratios[-1]:.2f}×"]


def _compare_batches(torch, scale):
    def accumulate_batches(batches):
        accumulator = sp.Accumulator()
        for batch in batches:
            accumulator.update(batch)
        return accumulator.moments

    def add_float32_products(batches):
        total = batches[0].new_zeros(2 * batches[0].shape[1:], dtype=torch.float32)
        for batch in batches:
            rows = batch.float()
            total.addmm_(rows.T, rows)

    for batch_count, row_count, feature_count in _BATCH_SHAPES:
        batch_count = max(1, int(batch_count * scale))
        x = torch.randn(batch_count * row_count, feature_count, device="cuda", dtype=torch.bfloat16)
        calls = (partial(f, x.split(row_count)) for f in (accumulate_batches, add_float32_products))
        times, entries = _measure_calls(torch, calls, x)
        label = f"{batch_count} of {row_count:,} × {feature_count:,}"
        yield [label, *entries, f"{times[1] / times[0]:.2f}×"]


def _compare_streaming(torch, scale):
    def copy_pinned(target, source):
        target.copy_(source, non_blocking=True)

    for row_count, feature_count in _STREAMED_SHAPES:
        x = torch.randn(max(2, int(row_count * scale)), feature_count, device="cuda").add_(3)
        host = x.cpu()
        calls = (
            partial(sp.accumulate, np.array(host.numpy()), device="cuda"),
            partial(copy_pinned, x, host.pin_memory()),
        )
        times, entries = _measure_calls(torch, calls, x)
        yield [f"{len(x):,} × {feature_count:,}", *entries, f"{times[1] / times[0]:.0%}"]


def _measure_calls(torch, calls, x):
    """Return each call's best time of five after a warm-up, and that with its error as text."""
    columns = slice(None, None, max(1, x.shape[1] // _CHECKED_COLUMNS))
    expected, times, entries = _compute_reference(torch, x[:, columns]), [], []
    std = expected.diagonal().sqrt()
    for call in calls:
        elapsed = []
        for _ in range(6):
            result = None
            torch.cuda.synchronize()
            start = time.perf_counter()
            result = call()
            torch.cuda.synchronize()
            elapsed.append(time.perf_counter() - start)
        times.append(1e3 * min(elapsed[1:]))
        entries.append(f"{times[-1]:.1f} ms")
        if result is not None:
            matrix = result.covariance(on_device=True) if type(result) is sp.Moments else result
            error = ((matrix[columns, columns] - expected) / std / std[:, None]).abs().max()
            entries[-1] += f", {float(error):.0e}"
    return times, entries


def _compute_reference(torch, x):
    """Two passes in float64. PyTorch sums in a tree, which a matrix product would not."""
    columns = x.T.double().contiguous()
    columns -= columns.mean(dim=1, keepdim=True)
    return torch.stack([(columns * column).mean(dim=1) for column in columns])
