import pytest

import streampca as sp
from tests.report.special_names import MODEL


@pytest.fixture(autouse=True)
def save_model_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sp.save(MODEL, "m.npz")
