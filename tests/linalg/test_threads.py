import os
from types import SimpleNamespace

import numpy as np
import pytest

from streampca.linalg import threads
from streampca.linalg.threads import ThreadTeam, get_blas_thread_count


@pytest.mark.parametrize("shape", [(3, 50, 7), (3, 7, 50), (0, 7, 50), (2, 0, 0)])
def test_team_product_equals_numpy_and_restores_blas_threads(shape, monkeypatch):
    monkeypatch.setattr(threads, "_MIN_THREAD_OPERATIONS", 1)
    rng, thread_count = np.random.default_rng(0), get_blas_thread_count()
    left, right = rng.random(shape[:2]), rng.random(shape[1:])
    with ThreadTeam(3) as team:
        assert get_blas_thread_count() == 1
        np.testing.assert_allclose(team.multiply(left, right), left @ right, rtol=1e-14)
    assert get_blas_thread_count() == thread_count


@pytest.mark.parametrize(
    ("idle_fractions", "own_cores", "expected"),
    [((1, 1, 1, 1), 0, 3), ((0, 1, 0, 1), 1, 2), ((0, 0, 0, 1), 0, 1)],
)
def test_idle_cores_exclude_other_processes(
    idle_fractions, own_cores, expected, tmp_path, monkeypatch
):
    clock = SimpleNamespace(seconds=0)

    def advance_clock(_):
        clock.seconds += 1
        ticks = (each * clock.seconds * os.sysconf("SC_CLK_TCK") for each in idle_fractions)
        lines = (f"cpu{core} 5 0 5 {9 + idle} 0 0 0" for core, idle in enumerate(ticks))
        (tmp_path / "stat").write_text("\n".join(lines))

    clock.monotonic, clock.process_time = lambda: clock.seconds, lambda: own_cores * clock.seconds
    clock.sleep = advance_clock
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(threads, "_CPU_TIMES_PATH", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    assert threads.count_idle_cores() is None
    advance_clock(0)
    assert threads.count_idle_cores() == expected
