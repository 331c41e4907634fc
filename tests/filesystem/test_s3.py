"""Reading and writing through a mock S3 server on loopback, with fault injection."""

import logging
import threading
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import zarr
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import streampca as sp
from streampca.filesystem import retries
from tests.helpers import assert_moments_match, create_rows, write_zarr

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
X = create_rows(offset=1e9)
SECRET = "very-secret-key"


class FaultInjectingApp:
    """``faults`` maps a path suffix to the HTTP statuses of its next requests."""

    def __init__(self):
        self.faults, self._lock = {}, threading.Lock()
        self._app = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        for suffix, statuses in self.faults.items():
            if environ["PATH_INFO"].endswith(suffix) and statuses:
                status = statuses.pop()
                code = "AccessDenied" if status == 403 else "BadGateway"
                start_response(f"{status} Failed", [])
                return [
                    f"<Error><Code>{code}</Code><Message>No {SECRET}</Message></Error>".encode()
                ]
        # Conditional writes are atomic in S3, but moto needs a lock for that.
        with self._lock:
            return list(self._app(environ, start_response))


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app = FaultInjectingApp()
    listener = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    app.options = {
        "key": "tester",
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{listener.port}",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }
    yield app
    listener.shutdown()
    listener.server_close()


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS", (0, 0, 0))
    server.faults.clear()
    fs, name = fsspec.filesystem("s3", use_listings_cache=False, **server.options), uuid.uuid4().hex
    fs.mkdir(name)
    fs.put(str(write_zarr(tmp_path / "x.zarr", X, (64, 4))), f"{name}/x.zarr", recursive=True)
    return f"s3://{name}", fs, {"storage_options": server.options}


def test_stores_files_directories_and_globs(bucket, tmp_path):
    url, fs, options = bucket
    write_zarr(tmp_path / "parts" / "a.zarr", X[:200], (16, 6), shards=(64, 6))
    np.save(tmp_path / "parts" / "b.npy", X[200:])
    fs.put(str(tmp_path / "parts"), f"{url}/parts", recursive=True)
    handle = zarr.open_array(f"{url}/x.zarr", mode="r", **options)
    for source in f"{url}/x.zarr", f"{url}/parts", f"{url}/parts/*", handle:
        assert_moments_match(sp.accumulate(source, workers=2, **options), X)
    with pytest.raises(sp.StreamPCAError, match="overlap"):
        sp.accumulate(handle) + sp.accumulate(f"{url}/x.zarr/", **options)
    with pytest.raises(FileNotFoundError, match="typo.zarr does not exist"):
        sp.accumulate(f"{url}/typo.zarr", **options)


def test_transient_errors_are_retried(bucket, server):
    url, _, options = bucket
    server.faults = {"c/3/1": [502, 502], "c/0/0": [502], "x.zarr/zarr.json": [502]}
    assert_moments_match(sp.accumulate(f"{url}/x.zarr", **options), X)
    assert not any(server.faults.values())


@pytest.mark.parametrize("status", [502, 403])
@pytest.mark.parametrize("file", ["c/3/1", "zarr.json"])
def test_failed_read_is_not_absent_and_leaks_no_secret(bucket, server, status, file):
    url, _, options = bucket
    server.faults = {file: [status] * 100}
    with pytest.raises(sp.StreamPCAError, match=f"Cannot re.*{file}") as caught:
        sp.accumulate(f"{url}/x.zarr", absent="fill", **options)
    # Four attempts by streampca, each with up to five by s3fs.
    assert 100 - len(server.faults[file]) <= 4 * 5
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_absent_chunk_is_an_error(bucket):
    url, fs, options = bucket
    fs.rm(f"{url}/x.zarr/c/1/1")
    with pytest.raises(sp.StreamPCAError, match="c/1/1.*not stored"):
        sp.accumulate(f"{url}/x.zarr", **options)


def test_states_checkpoints_and_scores_are_written(bucket):
    url, fs, options = bucket
    model = sp.pca(f"{url}/x.zarr", 2, checkpoint=f"{url}/run.npz", **options)
    sp.save(model, f"{url}/m.npz", **options)
    for name in "m.npz", "run.npz":
        assert_moments_match(sp.load(f"{url}/{name}", **options), X)
        assert not any(word.encode() in fs.cat(f"{url}/{name}") for word in (SECRET, "tester"))
    for rows in slice(None), slice(9):
        model.transform(f"{url}/x.zarr", f"{url}/s.zarr", rows=rows, **options)
        written = zarr.open_array(f"{url}/s.zarr", mode="r", **options)[...]
        np.testing.assert_allclose(written, model.transform(X[rows]), atol=1e-13)
    names = sorted(path.rpartition("/")[2] for path in fs.ls(url))
    assert names == ["m.npz", "run.npz", "s.zarr", "x.zarr"]


@pytest.mark.usefixtures("disable_settle_delay")
def test_concurrent_updates_lose_no_rows(bucket, tmp_path):
    url, _, options = bucket
    for index, part in enumerate(np.split(X, 5)):
        np.save(tmp_path / f"{index}.npy", part)
    with ThreadPoolExecutor(5) as pool:
        list(
            pool.map(
                lambda n: sp.update(f"{url}/m.npz", tmp_path / f"{n}.npy", **options), range(5)
            )
        )
    assert_moments_match(sp.load(f"{url}/m.npz", **options), X)


@pytest.mark.usefixtures("disable_settle_delay")
def test_update_sees_appended_rows(bucket, tmp_path):
    url, _, options = bucket
    sp.update(tmp_path / "m.npz", f"{url}/x.zarr", **options)
    zarr.open_array(f"{url}/x.zarr", **options).append(X[:99] + 1)
    assert_moments_match(
        sp.update(tmp_path / "m.npz", f"{url}/x.zarr", **options), np.r_[X, X[:99] + 1]
    )


@pytest.mark.usefixtures("disable_settle_delay")
def test_update_detects_changed_objects(bucket, tmp_path):
    url, fs, options = bucket
    state, x = tmp_path / "m.npz", X.copy()
    np.save(tmp_path / "a.npy", X + 1)
    fs.put(str(tmp_path / "a.npy"), f"{url}/a.npy")
    sp.update(state, url, **options)
    zarr.open_array(f"{url}/x.zarr", **options)[150] = x[150] = X[0]
    with pytest.raises(sp.StreamPCAError, match="x.zarr have been rewritten"):
        sp.update(state, url, **options)
    assert_moments_match(sp.update(state, url, on_change="replace", **options), np.r_[X + 1, x])
    fs.rm(f"{url}/a.npy")
    assert_moments_match(sp.update(state, url, **options), x)
