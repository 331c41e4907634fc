"""Data, stores and the extended-precision oracle that the tests share."""

import json
import shlex
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

from streampca.cli.commands import main
from streampca.execution.progress import ProgressTracker
from streampca.linalg import buffers

REFERENCE_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
requires_reference_data = pytest.mark.skipif(
    not REFERENCE_DATA_DIRECTORY.is_dir(), reason="the reference data is absent"
)
COMMAND = [sys.executable, "-m", "streampca"]


def load_reference_results():
    return json.loads((REFERENCE_DATA_DIRECTORY / "answers.json").read_text())


def create_rows(row_count=500, feature_count=6, offset=1e3, seed=0, dtype="f8"):
    """Correlated columns of unequal variance, far from zero."""
    rng = np.random.default_rng(seed)
    mixing = np.linalg.qr(rng.standard_normal((feature_count, feature_count)))[0]
    mixing *= np.linspace(3, 1, feature_count)[:, None]
    return (rng.standard_normal((row_count, feature_count)) @ mixing + offset).astype(dtype)


def compute_reference_moments(x, weights=None):
    """The mean and covariance by two passes in extended precision, after removing the first row."""
    x = np.asarray(x).reshape(len(x), -1).astype(np.longdouble)
    weights = np.ones(len(x), np.longdouble) if weights is None else np.asarray(weights, x.dtype)
    first = x[weights.argmax()].copy()
    x -= first
    center = weights @ x / weights.sum()
    x -= center
    return first + center, (x.T * weights) @ x / weights.sum()


def measure_covariance_error(moments, x, weights=None):
    """The largest error of an entry, in units of σᵢσⱼ."""
    _, expected = compute_reference_moments(x, weights)
    std = np.sqrt(expected.diagonal())
    scale = np.outer(std, std)
    return float((np.abs(moments.covariance() - expected) / np.where(scale, scale, 1e-300)).max())


def assert_moments_match(state, x, weights=None, tolerance=1e-14):
    """``state`` has the moments of exactly the rows ``x``."""
    moments = getattr(state, "moments", state)
    mean, covariance = compute_reference_moments(x, weights)
    assert moments.count == len(x)
    assert measure_covariance_error(moments, x, weights) <= tolerance
    max_error = 1e-14 * np.sqrt(covariance.diagonal()) + np.spacing(np.abs(moments.mean))
    assert (np.abs(moments.mean - mean) <= max_error).all()


def write_zarr(path, x, chunks=None, **options):
    chunks = chunks or (64, *x.shape[1:])
    array = zarr.create_array(path, shape=x.shape, dtype=x.dtype, chunks=chunks, **options)
    array[...] = x
    return path


def snapshot_directory(directory):
    """Everything under a directory, to show that a failure changed nothing."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


class CountingStore(zarr.storage.WrapperStore):
    """Records each chunk that is read."""

    def __init__(self, inner):
        super().__init__(inner)
        self.reads = []

    async def get(self, key, prototype, byte_range=None):
        if key.startswith("c/"):
            self.reads.append(key)
        return await super().get(key, prototype, byte_range)


def open_counting_array(path):
    store = CountingStore(zarr.storage.LocalStore(path, read_only=True))
    return zarr.open_array(store, mode="r"), store.reads


def run_python(code, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], text=True, **options
    )


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.005)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        # Pooled buffers are mapped, which tracemalloc would not see.
        with mock.patch.dict(buffers._idle_buffers, clear=True):
            function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def invoke_cli(command_line):
    return CliRunner().invoke(main, shlex.split(command_line), "streampca", catch_exceptions=False)


def run_cli(command_line):
    result = invoke_cli(command_line)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout) if "--json" in command_line else result.stdout


def drop_scatter_matrix(model):
    """The model with only the diagonal of its scatter matrix, as a wide solver returns it."""
    scatter_state = replace(
        model.state.scatter_state, matrix=model.state.scatter_state.diagonal.copy()
    )
    return replace(model, state=replace(model.state, scatter_state=scatter_state), solver="krylov")


def run_until_interrupted(monkeypatch, call, max_rows):
    """Run ``call`` and interrupt it once it has processed more than ``max_rows`` rows."""
    row_counts = []

    def advance(self, row_count):
        row_counts.append(row_count)
        if sum(row_counts) > max_rows:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ProgressTracker, "advance", advance)
        call()
