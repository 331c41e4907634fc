import pytest

from streampca.decomposition.solvers import gram, selection


@pytest.fixture(autouse=True)
def use_small_gram_blocks(monkeypatch):
    monkeypatch.setattr(gram, "_MAX_BLOCK_BYTES", 1)


@pytest.fixture(params=["streamed", "cached"])
def each_read_path(request, monkeypatch):
    min_values = 0 if request.param == "cached" else float("inf")
    monkeypatch.setattr(selection, "_MIN_CACHED_VALUES", min_values)
