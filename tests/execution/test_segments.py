import numpy as np
import pytest

import streampca as sp
from streampca.execution.executors.threads import ThreadExecutor
from streampca.stats.segments import get_max_segments
from streampca.stats.settings import Settings
from tests.helpers import assert_moments_match, create_rows, measure_peak_bytes, write_zarr


@pytest.mark.parametrize("workers", [1, 3])
def test_each_segment_has_the_moments_of_its_rows(tmp_path, workers):
    x = create_rows(2990, offset=1e9)
    moments = sp.accumulate(write_zarr(tmp_path / "x.zarr", x, (40, 6)), workers=workers)
    assert [segment.row_count for segment in moments.segments] == [1480, 760, 360, 200, 190]
    for segment in moments.segments:
        (rows,) = segment.rows.values()
        assert_moments_match(sp.Moments(segment.state, moments.features), x[rows.to_indices()])
    assert_moments_match(moments, x)


def test_fit_with_segments_stays_within_its_estimate(tmp_path, monkeypatch):
    path = write_zarr(tmp_path / "x.zarr", create_rows(12_000, 200), (100, 200), compressors=None)
    plans, create_plan = [], ThreadExecutor.create_plan
    monkeypatch.setattr(
        ThreadExecutor, "create_plan", lambda *a: plans.append(create_plan(*a)) or plans[-1]
    )
    assert len(sp.accumulate(path, workers=2).segments) > 3
    peak_bytes = measure_peak_bytes(lambda: sp.accumulate(path, workers=2))
    sizing = plans[-1].partitioning.sizing
    assert peak_bytes <= sizing.memory.get_total(sizing.worker_count)


def test_segment_count_is_bounded(tmp_path):
    total = sp.Moments()
    for index, rows in enumerate(np.split(create_rows(1000), 100)):
        np.save(tmp_path / f"{index}.npy", rows)
    for index in range(100):
        total += sp.accumulate(tmp_path / f"{index}.npy")
    assert 4 < len(total.segments) <= 16
    assert total.segments[-1].row_count <= 20
    assert [get_max_segments(count, Settings()) for count in (8, 2048, 2049)] == [16, 2, 1]
