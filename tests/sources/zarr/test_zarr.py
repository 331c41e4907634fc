"""Zarr layouts, stores, and absent or corrupt chunks."""

import json
import shutil
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

import streampca as sp
from tests.helpers import (
    assert_moments_match,
    create_rows,
    open_counting_array,
    snapshot_directory,
    write_zarr,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:Numcodecs codecs are not"),
    pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`"),
]
INNER_SHARDS = zarr.codecs.ShardingCodec(chunk_shape=(16, 2))
LAYOUTS = {
    "rows": {"chunks": (64, 6)},
    "rows and columns": {"chunks": (64, 4)},
    "single columns": {"chunks": (200, 1)},
    "larger than the array": {"chunks": (1000, 10)},
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec()},
    "gzip and checksum": {"compressors": [GzipCodec(), Crc32cCodec()]},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"chunks": (64, 4), "filters": [TransposeCodec(order=(1, 0))]},
    "shards": {"chunks": (16, 2), "shards": (64, 4)},
    "shard index at start": {
        "chunks": (16, 6),
        "shards": {"shape": (64, 6), "index_location": "start"},
    },
    "compressed shards": {"serializer": INNER_SHARDS},
    "delegated codec": {"compressors": {"name": "numcodecs.bz2", "configuration": {}}},
    "dotted keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "v2": {"zarr_format": 2, "chunks": (64, 4)},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 Fortran": {"zarr_format": 2, "order": "F", "chunks": (64, 4)},
    "v2 filtered": {
        "zarr_format": 2,
        "filters": [numcodecs.Shuffle(8)],
        "compressors": numcodecs.LZ4(),
        "fill_value": None,
    },
}


def find_second_row_chunk(path):
    """The file and key of the first chunk of the second chunk row."""
    names = ("c/1/0", "1.0")
    return next((path / name, name) for name in names if (path / name).exists())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_match_zarr_python(layout, tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(), **LAYOUTS[layout])
    x = zarr.open_array(path, mode="r")[...]
    assert_moments_match(sp.accumulate(path, workers=2), x)
    assert_moments_match(
        sp.accumulate(path, rows=slice(37, 411, 3), columns=[5, 0, 1]), x[37:411:3, [5, 0, 1]]
    )
    assert_moments_match(sp.accumulate(open_counting_array(path)[0]), x)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "<i2", ">u2", ">i4", "i8", "f2", ">f4", ">f8"])
def test_real_dtypes(dtype, zarr_format, tmp_path):
    x = np.random.default_rng(0).integers(0, 3, (300, 5)).astype(dtype)
    assert_moments_match(
        sp.accumulate(write_zarr(tmp_path / "x.zarr", x, (64, 3), zarr_format=zarr_format)), x
    )


@pytest.mark.parametrize("chunks", [(7, 3, 4, 2), (7, 2, 3, 1), (50, 1, 4, 2)])
def test_feature_axes_are_flattened(chunks, tmp_path):
    x = create_rows(40, 24)
    path = write_zarr(tmp_path / "x.zarr", x.reshape(40, 3, 4, 2), chunks)
    assert_moments_match(sp.accumulate(path), x)
    assert_moments_match(sp.accumulate(path, columns=[23, 2, 9]), x[:, [23, 2, 9]])


def test_1d_array_has_one_feature(tmp_path):
    x = create_rows(feature_count=1)
    assert_moments_match(sp.accumulate(write_zarr(tmp_path / "x.zarr", x[:, 0])), x)


def test_rectilinear_chunks(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        path = write_zarr(tmp_path / "x.zarr", create_rows(), [[100, 100, 100, 7, 193], [1, 5]])
        assert_moments_match(sp.accumulate(path, workers=2), create_rows())


@pytest.mark.parametrize("prefix", ["", "x.zarr/"])
def test_zip_files(prefix, tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(), (16, 2), shards=(64, 4))
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        for file in path.rglob("*"):
            archive.write(file, prefix + file.relative_to(path).as_posix())
    assert_moments_match(sp.accumulate(tmp_path / "x.zip", workers=2), create_rows())


def test_open_arrays_and_file_urls(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows())
    in_memory = zarr.create_array({}, data=create_rows(), chunks=(64, 4))
    for source in zarr.open_array(path), f"file://{path}", f"{path}/", in_memory:
        assert_moments_match(sp.accumulate(source), create_rows())


def test_http_store(tmp_path):
    class SilentHandler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    write_zarr(tmp_path / "x.zarr", create_rows(), (64, 4))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SilentHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            root = f"http://127.0.0.1:{server.server_port}"
            assert_moments_match(sp.accumulate(f"{root}/x.zarr"), create_rows())
            with pytest.raises(FileNotFoundError, match="y.zarr does not exist"):
                sp.accumulate(f"{root}/y.zarr")
            moments = sp.accumulate(root.replace("//", "//me:hunter2@") + "/x.zarr")
            assert [entry.location for entry in moments.manifest] == [f"{root}/x.zarr"]
        finally:
            server.shutdown()


def test_array_selection_in_groups(tmp_path):
    path = tmp_path / "g.zarr"
    group = zarr.create_group(path)
    group.create_array("time", data=np.arange(500))
    group.create_array("inner/x", data=create_rows())
    for source in path, group, group["inner"]:
        assert_moments_match(sp.accumulate(source), create_rows())
    group.create_array("y", data=create_rows(seed=1))
    with pytest.raises(sp.StreamPCAError, match="several arrays: inner/x, y"):
        sp.accumulate(path)
    with pytest.raises(sp.StreamPCAError, match="no array named 'z'"):
        sp.accumulate(path, variable="z")
    model = sp.pca(path, variable="y")
    assert_moments_match(model, create_rows(seed=1))
    np.testing.assert_array_equal(model.transform(path), model.transform(create_rows(seed=1)))


def test_packed_values_are_decoded_and_markers_are_missing(tmp_path):
    packed = np.random.default_rng(0).integers(-500, 500, (200, 3)).astype("i2")
    packed[9, 1] = -9999
    attributes = {"scale_factor": -0.25, "add_offset": 280.0, "_FillValue": -9999}
    path = write_zarr(tmp_path / "x.zarr", packed, attributes=attributes)
    with pytest.raises(sp.StreamPCAError, match="NaN at row 9, column 1"):
        sp.accumulate(path)
    assert_moments_match(sp.accumulate(path, missing="drop"), np.delete(packed, 9, 0) * -0.25 + 280)


def test_selections_read_only_their_chunks(tmp_path):
    array, reads = open_counting_array(write_zarr(tmp_path / "x.zarr", create_rows(), (100, 2)))
    mask = np.isin(np.arange(500), [3, 4, 499])
    assert_moments_match(
        sp.accumulate(array, rows=mask, exclude=[2, 3]), create_rows()[mask][:, [0, 1, 4, 5]]
    )
    assert sorted(reads) == ["c/0/0", "c/0/2", "c/4/0", "c/4/2"]


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "larger than the array"])
@pytest.mark.parametrize("corruption", ["deleted", "emptied", "halved", "truncated"])
def test_error_names_absent_or_corrupt_chunk(layout, corruption, tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(), **LAYOUTS[layout])
    file, name = find_second_row_chunk(path)
    data = file.read_bytes()
    file.unlink()
    if corruption != "deleted":
        file.write_bytes(data[: {"emptied": 0, "halved": len(data) // 2}.get(corruption, -3)])
    cause = 'not stored.*absent="fill".*absent="skip"' if corruption == "deleted" else "corrupt"
    with pytest.raises(sp.StreamPCAError, match=f"{name} of .*x.zarr.*{cause}"):
        sp.pca(path, 2, absent="error" if corruption == "deleted" else "fill")


@pytest.mark.parametrize("layout", [{}, {"shards": (64, 4)}])
def test_absent_policies(layout, tmp_path):
    x = create_rows()
    x[32:48, 2:4] = 7
    path = write_zarr(tmp_path / "x.zarr", x, (16, 2), fill_value=7, **layout)
    for source in path, da.from_zarr(path):
        with pytest.raises(sp.StreamPCAError, match="rows 32:48. is not stored"):
            sp.accumulate(source)
    assert_moments_match(sp.accumulate(path, absent="fill"), x)
    assert_moments_match(sp.accumulate(path, columns=[0, 5]), x[:, [0, 5]])
    weights, kept = np.arange(500.0), np.r_[:32, 48:500]
    skipped = sp.pca(path, 2, absent="skip", weights=weights)
    assert_moments_match(skipped, x[kept], weights[kept])
    assert skipped.moments.dropped == 16
    scores = skipped.transform(path)
    assert np.isnan(scores[32:48]).all()
    np.testing.assert_allclose(scores[kept], skipped.transform(x[kept]), atol=1e-12)
    with pytest.raises(sp.StreamPCAError, match="not stored"):
        skipped.transform(shutil.copytree(path, tmp_path / "other.zarr"))


def test_absent_chunk_in_compressed_shard(tmp_path):
    x = create_rows()
    x[32:48, 2:4] = 0
    path = write_zarr(tmp_path / "x.zarr", x, serializer=INNER_SHARDS)
    with pytest.raises(sp.StreamPCAError, match="c/0/0.*not stored"):
        sp.accumulate(path)
    assert_moments_match(sp.accumulate(path, absent="fill"), x)


@pytest.mark.parametrize("layout", [{}, {"shards": (64, 4)}])
def test_never_stored_column_block_is_no_evidence(layout, tmp_path):
    x = create_rows()
    x[:, 2:4] = 0
    path = write_zarr(tmp_path / "x.zarr", x, (16, 2), **layout)
    with pytest.raises(sp.StreamPCAError, match="not stored"):
        sp.accumulate(path)
    assert_moments_match(sp.accumulate(path, absent="fill"), x)
    assert_moments_match(sp.accumulate(path, exclude=[2, 3]), x[:, [0, 1, 4, 5]])
    zarr.open_array(path)[499, 2] = 1
    with pytest.raises(sp.StreamPCAError, match="not stored"):
        sp.accumulate(path, rows=slice(100))


def test_absent_chunk_with_nan_fill_reads_as_nan(tmp_path):
    path = write_zarr(tmp_path / "x.zarr", create_rows(), fill_value=np.nan)
    (path / "c/1/0").unlink()
    with pytest.raises(sp.StreamPCAError, match="NaN at row 64, column 0"):
        sp.accumulate(path)
    assert_moments_match(sp.accumulate(path, missing="drop"), create_rows()[np.r_[:64, 128:500]])


def test_deleted_store_is_not_read_as_fill(tmp_path):
    array = zarr.open_array(write_zarr(tmp_path / "x.zarr", create_rows()), mode="r")
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(sp.StreamPCAError, match="no longer exists"):
        sp.accumulate(array, absent="fill")


@pytest.mark.parametrize("name", ["typo.zarr", "typo", "deep/typo.zip", "typo.npy", "typo*.zarr"])
def test_nonexistent_path_creates_nothing(name, tmp_path):
    with pytest.raises(FileNotFoundError, match="typo"):
        sp.pca(tmp_path / name)
    assert not snapshot_directory(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compressor": {"id": "no-such-codec"}}, "no-such-codec.*install"),
        ({"compressor": {"id": "pickle"}}, "pickle"),
        ({"dtype": "<c8", "fill_value": None}, "Complex"),
        ({"dtype": "<U2", "fill_value": None}, "text"),
        ({"shape": [0, 6]}, "no rows"),
        ({"shape": "wide"}, "Cannot open"),
    ],
)
def test_invalid_metadata_is_rejected(change, message, tmp_path):
    file = write_zarr(tmp_path / "x.zarr", create_rows(), zarr_format=2) / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(sp.StreamPCAError, match=message):
        sp.accumulate(file.parent)


@pytest.mark.parametrize("codec", [zarr.codecs.ZstdCodec(), zarr.codecs.BloscCodec()])
def test_short_chunk_does_not_expose_stale_buffer(tmp_path, codec):
    x = create_rows(30_000)
    path = write_zarr(tmp_path / "x.zarr", x, (10_000, 6), compressors=codec)
    assert_moments_match(sp.accumulate(path, workers=1), x)
    other = write_zarr(tmp_path / "y.zarr", x[:9000], (9000, 6), compressors=codec)
    (path / "c" / "1" / "0").write_bytes((other / "c" / "0" / "0").read_bytes())
    with pytest.raises(sp.StreamPCAError, match="c/1/0.*corrupt.*432,000 bytes, not 480,000"):
        sp.accumulate(path, workers=1)
