"""File locks: mutual exclusion, killed holders and unusable directories."""

import errno
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import streampca as sp
from streampca.errors import WriteError
from streampca.filesystem import lock_files
from streampca.filesystem.location import Location
from streampca.filesystem.lock_files import acquire_lock
from streampca.filesystem.locks import lock_file
from tests.helpers import assert_moments_match, create_rows

HOLDER_SCRIPT = """
import errno, fcntl, sys
from unittest.mock import Mock
from streampca.filesystem.atomic import write_atomically
from streampca.filesystem.location import Location
from streampca.filesystem.locks import lock_file

if sys.argv[2] == "False":
    fcntl.flock = Mock(side_effect=OSError(errno.ENOLCK, "unsupported"))
location = Location.parse(sys.argv[1])
with lock_file(location), write_atomically(location):
    print("locked", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=[True, False], ids=["flock", "no flock"])
def has_flock(request):
    if not request.param:
        request.getfixturevalue("disable_flock")
    return request.param


def test_lock_serializes_threads_and_leaves_no_file(tmp_path, has_flock):
    (counter := tmp_path / "counter").write_text("0")

    def increment_counter(_):
        with lock_file(Location.parse(counter)):
            value = int(counter.read_text())
            time.sleep(0.001)
            counter.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(100)))
    assert counter.read_text() == "100"
    assert os.listdir(tmp_path) == ["counter"]


def test_killed_holder_releases_lock_and_its_files_are_deleted(tmp_path, has_flock):
    path = tmp_path / "m.npz"

    def acquire_and_release():
        with lock_file(Location.parse(path)):
            pass

    command = [sys.executable, "-c", HOLDER_SCRIPT, path, str(has_flock)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as holder,
    ):
        assert holder.stdout.readline() == b"locked\n"
        waiter = pool.submit(acquire_and_release)
        with pytest.raises(TimeoutError):
            waiter.result(timeout=0.5)
        suffixes = {Path(file.name.removesuffix(".soft")).suffix for file in tmp_path.iterdir()}
        assert suffixes == {".lease", ".lock", ".partial"}
        holder.kill()
        holder.wait()
        waiter.result(timeout=30)
    assert os.listdir(tmp_path) == []


def test_missing_directory_is_not_created(tmp_path):
    location = Location.parse(tmp_path / "missing" / "m.npz")
    with pytest.raises(WriteError, match="missing does not exist"), lock_file(location):
        pass
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(os.geteuid() == 0, reason="root ignores permissions")
def test_read_only_directory_raises(tmp_path):
    (tmp_path / "directory").mkdir(0o500)
    location = Location.parse(tmp_path / "directory" / "m.npz")
    with pytest.raises(WriteError, match="is read-only"), lock_file(location):
        pass


def test_marker_of_another_host_expires_only_without_renewal(tmp_path, disable_flock, monkeypatch):
    monkeypatch.setattr(lock_files, "_MARKER_SECONDS", 0.3)
    path, marker = str(tmp_path / "lock"), tmp_path / "lock.soft"
    with acquire_lock(path):
        record = marker.read_text()
        with pytest.raises(TimeoutError), acquire_lock(path, timeout=0.5):
            pass
    assert socket.gethostname() in record
    marker.write_text(record.replace(socket.gethostname(), "another-host"))
    with pytest.raises(TimeoutError), acquire_lock(path, timeout=0):
        pass
    with acquire_lock(path, timeout=10):
        assert "another-host" not in marker.read_text()


def test_holder_that_lost_its_marker_does_not_write(tmp_path, disable_flock):
    location = Location.parse(tmp_path / "m.npz")
    with lock_file(location):
        (tmp_path / ".m.npz.lock.soft").unlink()
        with pytest.raises(WriteError, match="another process has taken it"):
            sp.save(sp.accumulate([[1.0]]), location.path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_update_without_flock(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_number, "unsupported")))
    x = create_rows()
    for name, rows in ("a.npy", x[:200]), ("b.npy", x[200:]):
        np.save(tmp_path / name, rows)
    sp.save(sp.accumulate(tmp_path / "a.npy"), tmp_path / "m.npz")
    sp.update(tmp_path / "m.npz", tmp_path / "b.npy")
    assert_moments_match(sp.load(tmp_path / "m.npz"), x)
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "b.npy", "m.npz"]
