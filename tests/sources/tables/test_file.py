"""Every table file format through every entry point."""

import http.server
import json
import os
import threading
from functools import partial

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import streampca as sp
from streampca.cli.commands import main
from streampca.execution.progress import ProgressTracker
from streampca.sources.tables import parquet
from tests.helpers import assert_moments_match, run_until_interrupted
from tests.sources.tables.samples import (
    IDS,
    NAMES,
    WRITERS,
    X,
    create_table,
    split_weights,
    write_csv,
)


def test_file_numeric_columns_are_selected(table_file):
    moments = sp.accumulate(table_file, workers=2)
    assert_moments_match(moments, X)
    assert (moments.feature_names, moments.features.left_out) == (NAMES, ("id",))
    mask = np.arange(900) % 7 < 3
    assert_moments_match(
        sp.accumulate(table_file, columns=["d", "a"], rows=mask), X[mask][:, [3, 0]]
    )
    assert_moments_match(
        sp.accumulate(table_file, weights="b", rows=slice(150, 777)), *split_weights(X[150:777])
    )
    with pytest.raises(sp.StreamPCAError, match=f"'id' of .*{table_file.name} contains text"):
        sp.accumulate(table_file, columns=["id", "a"])


def test_file_with_parts_estimator_transform_and_cli(table_file):
    parts = [sp.accumulate(table_file, part=(index, 4)) for index in range(4)]
    assert all(part.count for part in parts)
    assert_moments_match(sp.merge(parts), X)
    estimator = sp.StreamingPCA(2).fit(table_file)
    assert list(estimator.feature_names_in_) == NAMES
    np.testing.assert_allclose(
        estimator.transform(table_file), estimator.model_.transform(X), atol=1e-12
    )
    output = json.loads(CliRunner().invoke(main, ["fit", str(table_file), "--json"]).stdout)
    np.testing.assert_allclose(output["variances"], sp.pca(X).variances, rtol=1e-12)


def test_remote_file(table_file):
    memory = fsspec.filesystem("memory")
    memory.pipe_file(
        path := f"/{table_file.parent.name}/{table_file.name}", table_file.read_bytes()
    )
    assert_moments_match(sp.accumulate(f"memory://{path}", workers=2), X)
    memory.rm(path)


class RangeRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self, body=False):
        data = self.server.data
        first, _, last = self.headers.get("Range", "=0-").partition("=")[2].partition("-")
        data = data[int(first) : int(last or len(data)) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data * body)

    def do_GET(self):
        self.do_HEAD(body=True)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("name", ["t.parquet", "t.csv.gz"])
def test_http_url(name, tmp_path):
    WRITERS[name](create_table(), tmp_path / name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.data = (tmp_path / name).read_bytes()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            assert_moments_match(sp.accumulate(f"http://127.0.0.1:{server.server_port}/{name}"), X)
        finally:
            server.shutdown()


def test_resume_directory_from_checkpoint(table_file, tmp_path, monkeypatch):
    (directory := tmp_path / "data").mkdir()
    for part in range(3):
        WRITERS[table_file.name](
            create_table(X[part * 300 :][:300]), directory / f"{part}{table_file.name}"
        )
    accumulate = partial(sp.accumulate, directory, checkpoint=tmp_path / "c.npz", workers=1)
    run_until_interrupted(monkeypatch, accumulate, 650)
    assert 0 < sp.load(tmp_path / "c.npz").count <= 650
    assert_moments_match(accumulate(), X)


def test_update_defers_incomplete_file(table_file, tmp_path, caplog):
    (directory := tmp_path / "data").mkdir()
    WRITERS[table_file.name](create_table(X[:300]), directory / f"1{table_file.name}")
    WRITERS[table_file.name](
        create_table(X[300:]), growing_file := directory / f"2{table_file.name}"
    )
    content = growing_file.read_bytes()
    for size in 0, 3, len(content) // 2 | 1:
        caplog.clear()
        growing_file.write_bytes(content[:size])
        state = sp.update(tmp_path / "m.npz", directory)
        assert_moments_match(state, X[: state.count])
        assert 300 <= state.count < 900
        assert growing_file.name in caplog.text
    growing_file.write_bytes(content)
    assert_moments_match(sp.update(tmp_path / "m.npz", directory), X)
    WRITERS[table_file.name](create_table(X[300:] + 1), growing_file)
    with pytest.raises(sp.StreamPCAError, match="rewritten"):
        sp.update(tmp_path / "m.npz", directory)


def test_every_format_on_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    for index, (name, write) in enumerate(WRITERS.items()):
        write(create_table(X + index), tmp_path / name)
    files = [tmp_path / name for name in WRITERS]
    all_rows = np.vstack([X + index for index in range(len(files))])
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "n_workers": 2}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(dashboard_address=None, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        model = sp.pca(files, 2, client=client)
        model.transform(files, tmp_path / "s.parquet", keep="id", client=client)
        for frame in (
            pl.from_arrow(create_table()),
            dd.from_pandas(create_table().to_pandas(), npartitions=3),
        ):
            assert_moments_match(sp.accumulate(frame, client=client), X)
    assert_moments_match(model, all_rows)
    written = pd.read_parquet(tmp_path / "s.parquet")
    assert list(written.pop("id")) == IDS * len(files)
    np.testing.assert_allclose(written, model.transform(all_rows), atol=1e-12)


def test_files_are_aligned_by_name(tmp_path):
    pq.write_table(create_table().slice(0, 0), tmp_path / "0.parquet")
    (tmp_path / "00.csv").write_text("id,a,b,c,d\n")
    pq.write_table(create_table(X[:400]), tmp_path / "1.parquet")
    write_csv(create_table(X[400:]).select(["d", "c", "id", "b", "a"]), tmp_path / "2.csv")
    assert_moments_match(
        sp.accumulate([tmp_path / "00.csv", tmp_path / "*.parquet", tmp_path / "2.csv"]), X
    )
    pq.write_table(create_table().set_column(2, "b", [IDS]), tmp_path / "3.parquet")
    with pytest.raises(sp.StreamPCAError, match="'b' of .*3.parquet contains text"):
        sp.accumulate(tmp_path / "*.parquet")


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.csv.gz"])
def test_corrupt_file_error_names_file(name, tmp_path):
    WRITERS[name](create_table(), path := tmp_path / name)
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(sp.StreamPCAError, match=f"{name} is truncated"):
        sp.accumulate(path)
    path.write_bytes(b"something else entirely")
    with pytest.raises(sp.StreamPCAError, match=name):
        sp.accumulate(path)


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_large_chunk_has_bounded_memory(name, tmp_path, monkeypatch):
    x = np.random.default_rng(0).random((1_500_000, 4))
    data, path = pa.table(list(x.T), NAMES), tmp_path / name
    if name == "t.arrow":
        with pa.ipc.new_file(str(path), data.schema) as writer:
            writer.write_table(data)
    else:
        pq.write_table(data, path, len(x), use_dictionary=False, compression=None)
    monkeypatch.setattr(parquet, "_MAX_SERIAL_GROUP_BYTES", 0)
    before, allocated = pa.total_allocated_bytes(), []
    monkeypatch.setattr(
        ProgressTracker, "advance", lambda *_: allocated.append(pa.total_allocated_bytes())
    )
    model = sp.pca(path, weights="d", memory="100MB")
    model.transform(path, tmp_path / "s.npy", memory="100MB")
    assert max(allocated) - before < x.nbytes / 3
    np.testing.assert_allclose(model.mean, np.average(x[:, :3], 0, x[:, 3]), rtol=1e-12)
    np.testing.assert_allclose(np.load(tmp_path / "s.npy")[::999], model.transform(x[::999, :3]))
