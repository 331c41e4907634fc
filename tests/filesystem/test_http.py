"""HTTP statuses, for every format that is read by URL."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca as sp
from streampca.filesystem import retries
from tests.helpers import assert_moments_match, create_rows, write_zarr

X = create_rows(40, 3).round(3)
NAMES = ["x.zarr", "x.zip", "x.npy", "x.parquet", "x.arrow", "x.csv", "x.h5", "x.nc"]


class FileHandler(BaseHTTPRequestHandler):
    """Serves byte ranges, unless ``server.get_status(handler)`` returns an error status."""

    def do_HEAD(self):
        file = self.server.directory / self.path.partition("?")[0].lstrip("/")
        status = self.server.get_status(self)
        status = status or (None if file.is_file() else 404)
        data = b"" if status else file.read_bytes()
        if not status and "Range" in self.headers:
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            status, data = 206, data[int(first) : int(last or len(data)) + 1]
        self.send_response(status or 200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    directory, frame = tmp_path_factory.mktemp("http"), pd.DataFrame(X, columns=[*"abc"])
    write_zarr(directory / "x.zarr", X, (16, 3))
    with zarr.storage.ZipStore(directory / "x.zip", mode="w") as store:
        write_zarr(store, X)
    np.save(directory / "x.npy", X)
    for name in "x.parquet", "download":
        frame.to_parquet(directory / name)
    frame.to_feather(directory / "x.arrow")
    frame.to_csv(directory / "x.csv", index=False)
    with h5py.File(directory / "x.h5", "w") as file:
        file["x"] = X
    xr.Dataset({"x": (("time", "site"), X)}).to_netcdf(directory / "x.nc", engine="h5netcdf")
    sp.save(sp.accumulate(X), directory / "m.npz")
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.directory, server.url = directory, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running_server, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0, 0, 0))
    running_server.retry_after = "0"
    return running_server


def read_url(url):
    return sp.load(url) if url.endswith(".npz") else sp.accumulate(url)


@pytest.mark.parametrize("name", [*NAMES, "download", "m.npz", "*.csv"])
def test_status_is_reported(server, name):
    for status in 401, 403, 429, 500, 503:
        server.get_status = lambda *_, status=status: status
        with pytest.raises(sp.StreamPCAError, match=f"HTTP {status} ") as raised:
            read_url(f"{server.url}/{name}")
        assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize("name", NAMES)
def test_missing_file_is_reported(server, name):
    server.get_status = lambda *_: 404
    with pytest.raises(FileNotFoundError, match=rf"{name} does not exist \(HTTP 404"):
        sp.accumulate(f"{server.url}/{name}")


@pytest.mark.parametrize("name", [*NAMES, "m.npz"])
def test_status_is_reported_at_any_stage_of_a_read(server, name):
    """As when a token expires. The read succeeds only once no request is denied."""
    for allowed_count in count():
        requests = count()
        server.get_status = lambda *_, r=requests, n=allowed_count: 403 * (next(r) >= n)
        try:
            result = read_url(f"{server.url}/{name}")
            break
        except sp.StreamPCAError as error:
            message = str(error)
        assert "HTTP 403 Forbidden" in message
    assert_moments_match(result, X)


@pytest.mark.parametrize("name", [*NAMES, "m.npz"])
def test_transient_status_is_retried(server, name):
    attempts = Counter()

    def get_status(request):
        attempts[key := (request.command, request.path, request.headers["Range"])] += 1
        return {1: 429, 2: 503}.get(attempts[key])

    server.get_status = get_status
    assert_moments_match(read_url(f"{server.url}/{name}"), X)


@pytest.mark.parametrize(("status", "expected_count"), [(403, 1), (503, 4)])
def test_attempt_count(server, status, expected_count):
    paths = []

    def get_status(request):
        paths.append(request.path)
        return status * request.path.endswith("c/1/0")

    server.get_status, url = get_status, f"{server.url}/x.zarr"
    for source in url, zarr.open_array(url, mode="r"):
        paths.clear()
        with pytest.raises(sp.StreamPCAError, match=f"c/1/0 .*HTTP {status}"):
            sp.accumulate(source, absent="fill")
        assert paths.count("/x.zarr/c/1/0") == expected_count


def test_retry_after_is_used(server, monkeypatch):
    delays, statuses = [], iter([429])

    async def record_delay(seconds):
        delays.append(seconds)

    monkeypatch.setattr("streampca.filesystem.http.sleep", record_delay)
    server.get_status, server.retry_after = lambda *_: next(statuses, None), "7"
    assert_moments_match(sp.accumulate(f"{server.url}/x.npy"), X)
    assert delays == [7]


def test_signed_url_is_read_although_other_requests_are_denied(server):
    path = "/download?signature=secret"
    server.get_status = lambda request: 403 * ((request.command, request.path) != ("GET", path))
    assert_moments_match(sp.accumulate(server.url + path), X)
    with pytest.raises(sp.StreamPCAError, match="HTTP 403") as raised:
        sp.accumulate(f"{server.url}/x.csv?signature=secret")
    assert "secret" not in str(raised.value)
