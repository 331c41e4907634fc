"""The order in which a backend uses streams, observed through streams that only record it."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest

from streampca.backends.gpu import backend as backend_module
from streampca.backends.gpu.libraries import TorchBackend
from streampca.stats.scatter.device_reducer import DeviceReducer
from streampca.stats.settings import Settings
from tests.backends.devices import torch
from tests.helpers import create_rows


class RecordingStream(NamedTuple):
    name: str
    events: list

    def wait_stream(self, other):
        self.events.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self.events.append(f"host waits for {self.name}")


@pytest.fixture
def recording(monkeypatch):
    """A backend, its log of events, and the stack whose last item is the current stream."""
    events = []
    streams = [RecordingStream("home", events)]

    class RecordingBackend(TorchBackend):
        def get_current_stream(self):
            return streams[-1]

        @contextmanager
        def activate(self, stream=None):
            streams.append(stream or streams[-1])
            yield
            streams.pop()

        def _create_stream(self):
            events.append("create")
            return RecordingStream("copy", events)

        def find_valid_rows(self, block):
            events.append(f"read on {streams[-1].name}")
            return super().find_valid_rows(block)

    monkeypatch.setattr(backend_module, "_idle_streams", backend_module._idle_streams.copy())
    return RecordingBackend("cpu"), events, streams


def test_a_reducer_is_ordered_after_and_before_another_stream(recording, monkeypatch):
    (backend, events, streams), rows = recording, torch.tensor(create_rows())
    monkeypatch.setattr("streampca.stats.scatter.device_reducer._MAX_STAGED_VALUES", 1000)
    reducer = DeviceReducer(backend, 6, Settings())
    reducer.add(rows, None, 0)
    assert events == ["read on home"]
    streams.append(RecordingStream("other", events))
    reducer.add(rows, None, 1)
    assert events[1:] == ["home waits for other", "read on home", "other waits for home"]
    reducer.add(rows[:2], None, 2)
    assert events[4:] == ["home waits for other", "other waits for home"]
    assert reducer.finish().state.count == 1002


def test_host_rows_use_a_reused_stream_that_ends_before_transfer_does(recording):
    backend, events, streams = recording
    for _ in range(2):
        with backend.transfer(create_rows()):
            events.append(f"multiply on {streams[-1].name}")
    assert events == ["create", *["multiply on copy", "host waits for copy"] * 2]
