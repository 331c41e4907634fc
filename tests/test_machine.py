"""The memory budget under an address-space limit."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from streampca.execution.planning import budget
from streampca.execution.planning.budget import MemoryBudget, MemoryEstimate
from streampca.machine import estimate_worker_address_space, get_free_address_space
from tests.helpers import create_rows, run_python, write_zarr

LIMITED_SCRIPT = """
import resource, sys
import dask.threaded, numpy as np, scipy.linalg, zarr
import streampca as sp

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 450_000_000, resource.RLIM_INFINITY))
print(sp.accumulate(sys.argv[1], workers=64).count)
try:
    sp.accumulate(np.ones((3, 9000)))
except sp.StreamPCAError as error:
    print(error)
"""


@pytest.mark.parametrize("memory", [None, 10**12])
def test_budget_leaves_address_space_for_threads(monkeypatch, memory):
    free, worker_bytes = 10**9, estimate_worker_address_space()
    monkeypatch.setattr(budget, "get_free_address_space", lambda: free)
    limited, estimate = MemoryBudget.from_option(memory), MemoryEstimate(10**6, 10**6, 10**3, 0)
    worker_count = limited.count_fitting_workers(estimate, 64)
    assert worker_count > 1
    assert estimate.get_total(worker_count) + worker_count * worker_bytes < free
    assert limited.limit + worker_bytes < free


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_free_address_space_excludes_mapped_memory(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**40, 2**40))
    assert 0 < get_free_address_space() < 2**40 - 50 * 10**6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_jobs_under_address_space_limit(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(6400, 8), (100, 8))
    options = {"stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    with run_python(LIMITED_SCRIPT, path, **options) as process:
        count, message = process.communicate()[0].splitlines()
    assert count == "6400"
    assert "ulimit -v" in message
