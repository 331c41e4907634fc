"""The rows that the update tests append, with a large mean to expose cancellation."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streampca as sp
from tests.helpers import create_rows

X = create_rows(1000, offset=1e9)


def write_parquet(path, rows, names="abcdefg"):
    pq.write_table(pa.table(dict(zip(names, rows.T, strict=False))), path)
    return path


def assert_refused(state_path, source, message, **options):
    before = state_path.read_bytes()
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.update(state_path, source, **options)
    assert state_path.read_bytes() == before
