"""The buffer pool reuses memory only after it has become unreachable."""

import streampca as sp
from streampca.linalg import buffers
from tests.helpers import assert_moments_match, create_rows, run_python


def test_buffer_is_reused_only_when_no_view_remains():
    buffers.release_idle_buffers()
    first = buffers.allocate_aligned((2**15,), "f8")
    first[:], address = 7, first.ctypes.data
    view = first.reshape(2, -1).T[5:].view("i8")
    del first
    second = buffers.allocate_zeros((2**15,))
    assert (view.view("f8") == 7).all()
    del view
    third = buffers.allocate_zeros((2**15,))
    assert third.ctypes.data == address != second.ctypes.data
    assert not third.any()


def test_result_is_not_overwritten_by_later_runs():
    x = create_rows(3000, 300)
    first = sp.accumulate(x, workers=2)
    for seed in 1, 2:
        sp.accumulate(create_rows(3000, 300, seed=seed), workers=2)
    assert_moments_match(first, x)


def test_buffers_in_use_are_not_released_at_exit():
    code = """
import atexit, os, numpy as np, streampca as sp
x = np.random.default_rng(0).normal(size=(12_000, 200))
def check_at_exit():
    actual = accumulator.update(x[6000:]).moments.covariance(ddof=1)
    os._exit(0 if np.allclose(actual, np.cov(x.T), atol=1e-12) else 1)
atexit.register(check_at_exit)
accumulator = sp.Accumulator().update(x[:6000])
raise SystemExit(2)
"""
    assert run_python(code).wait() == 0
