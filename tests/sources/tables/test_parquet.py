"""Behavior specific to Parquet files."""

import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca as sp
from streampca.api.fitting import prepare_job
from streampca.sources.tables import parquet
from tests.helpers import (
    REFERENCE_DATA_DIRECTORY,
    assert_moments_match,
    create_rows,
    requires_reference_data,
)
from tests.sources.tables.samples import X, create_table


def test_only_selected_columns_are_read(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(create_table(), path, write_page_checksum=True, use_dictionary=False)
    with open(path, "r+b") as handle:
        handle.seek(pq.read_metadata(path).row_group(0).column(2).data_page_offset + 500)
        handle.write(b"damage")
    assert_moments_match(sp.accumulate(path, exclude="b"), X[:, [0, 2, 3]])
    with pytest.raises(sp.StreamPCAError, match="Cannot read .*t.parquet"):
        sp.accumulate(path)


@requires_reference_data
@pytest.mark.parametrize(
    "path", sorted(REFERENCE_DATA_DIRECTORY.glob("parquet/*.parquet")), ids=lambda p: p.stem
)
def test_files_from_other_writers(path):
    if path.stem == "list_columns":
        with pytest.raises(sp.StreamPCAError, match="No numeric column .* 'int64_list'"):
            sp.accumulate(path)
        return
    moments = sp.accumulate(path, missing="drop")
    columns = [column.to_pylist() for column in pq.read_table(path, columns=moments.feature_names)]
    x = np.array(
        [[np.nan if value is None else value for value in column] for column in columns], "f8"
    )
    (job_input,) = prepare_job(path, {})[0].inputs
    batches = job_input.source.read_batches(job_input.rows, job_input.columns)
    np.testing.assert_array_equal(np.vstack([batch.values for batch in batches]).astype("f8"), x.T)
    assert moments.count == np.isfinite(x).all(axis=0).sum()
    if (published := path.with_name(f"{path.stem}_expect.csv")).exists():
        from_csv = sp.accumulate(published, columns=moments.feature_names, missing="drop")
        assert from_csv.count == moments.count
        np.testing.assert_allclose(from_csv.variance(), moments.variance(), rtol=1e-12)
    if path.stem == "int32_with_null_pages":
        assert (moments.count, moments.dropped) == (725, 275)


def test_large_row_group_is_transposed_in_background_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_SERIAL_GROUP_BYTES", 1)
    x = create_rows(20_000, 130)
    pq.write_table(pa.table(list(x.T.copy()), list(map(str, range(130)))), tmp_path / "x.parquet")
    moments = sp.accumulate(tmp_path / "x.parquet", rows=slice(5, 19_000))
    assert_moments_match(moments.select(slice(0, None, 40)), x[5:19_000, ::40])
    deadline = time.monotonic() + 10
    while any(
        thread.name.startswith(("streampca-read", "streampca-fetch"))
        for thread in threading.enumerate()
    ):
        assert time.monotonic() < deadline
