"""Fixtures for the tests of table sources."""

import pytest

from streampca.sources.csv import segments
from tests.sources.tables.samples import WRITERS, create_table


@pytest.fixture(autouse=True)
def small_csv_segments(monkeypatch):
    monkeypatch.setattr(segments, "_HEAD_BYTES", 2**12)
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 2**12)
    monkeypatch.setattr(segments, "_MIN_SEGMENT_ROWS", 1)


@pytest.fixture(params=WRITERS)
def table_file(request, tmp_path):
    WRITERS[request.param](create_table(), path := tmp_path / request.param)
    return path
