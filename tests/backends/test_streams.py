"""Work on a caller's array is ordered with the caller's CUDA stream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import streampca as sp
from streampca.batches.devices import to_host
from streampca.sources.arrays import device as device_source
from tests.backends.devices import GPU_LIBRARIES, copy_to_library, requires_gpu, torch
from tests.helpers import assert_moments_match, create_rows

pytestmark = requires_gpu
X = create_rows(40_000, 8, 100)


class SlowStream:
    """A non-blocking stream that is current within its context."""

    def __init__(self, library):
        self.library = library
        if library == "torch":
            self._stream = torch.cuda.Stream()
            self._context = torch.cuda.stream(self._stream)
        else:
            import cupy

            self._context = cupy.cuda.Stream(non_blocking=True)
            self._stream = torch.cuda.ExternalStream(self._context.ptr)

    def __enter__(self):
        self._context.__enter__()
        return self

    def __exit__(self, *exception):
        self._context.__exit__(*exception)

    def queue_long_kernel(self):
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(400_000_000)

    def write_late(self, x):
        """Return an array that holds zeros until a long kernel has ended, and then ``x``."""
        source, rows = copy_to_library(self.library, x), copy_to_library(self.library, 0 * x)
        torch.cuda.synchronize()
        self.queue_long_kernel()
        rows[...] = source
        assert not self._stream.query()
        return rows


@pytest.fixture(params=GPU_LIBRARIES)
def library(request):
    return request.param


@pytest.mark.parametrize(
    "fit",
    [
        sp.accumulate,
        lambda rows: sp.accumulate(rows, workers=2, missing="drop"),
        lambda rows: sp.accumulate([rows[:20_000], rows[20_000:]], device="cuda"),
        lambda rows: sp.accumulate(iter([rows])),
        lambda rows: sp.Accumulator().update(rows),
        lambda rows: sp.StreamingPCA(2).fit(rows).moments_,
    ],
)
def test_pending_input_is_awaited(library, fit, monkeypatch):
    # Short batches make several partitions, which run on other threads.
    monkeypatch.setattr(device_source, "get_device_tile_values", lambda array: 512)
    fit(copy_to_library(library, X))  # Compiling the kernels would outlast the long one.
    with SlowStream(library) as stream:
        result = fit(stream.write_late(X))
    assert_moments_match(result, X)


def test_transform_is_ordered_on_both_sides(library):
    model = sp.pca(X, 3)
    model.transform(copy_to_library(library, X))
    with SlowStream(library) as stream:
        scores = to_host(model.transform(stream.write_late(X)))
        host_scores = model.transform(stream.write_late(X), device="cuda")
    assert_allclose([scores, host_scores], [model.transform(X)] * 2, atol=1e-12)


def test_an_accumulator_follows_batches_from_several_streams(library):
    accumulator, (first, second, third) = sp.Accumulator(), np.array_split(X, 3)
    with SlowStream(library) as home:
        accumulator.update(home.write_late(first))
    with SlowStream(library) as other:
        accumulator.update(other.write_late(second))
        rows = copy_to_library(library, third)
        # The accumulator's stream is busy, so it reads this batch long after update has returned.
        home.queue_long_kernel()
        accumulator.update(rows)
        rows[...] = 0
    assert_moments_match(accumulator, X)
