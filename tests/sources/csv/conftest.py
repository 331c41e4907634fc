"""Fixtures for the tests of CSV files."""

import pytest

from streampca.sources.csv import segments


@pytest.fixture
def write_text(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "_SEGMENT_BYTES", 1000)
    monkeypatch.setattr(segments, "_MIN_SEGMENT_ROWS", 1)

    def write_file(text, head_bytes=2**17):
        monkeypatch.setattr(segments, "_HEAD_BYTES", head_bytes)
        (path := tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file
