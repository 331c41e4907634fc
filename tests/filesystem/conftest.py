import errno
from unittest.mock import Mock

import pytest


@pytest.fixture
def disable_flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "unsupported")))
