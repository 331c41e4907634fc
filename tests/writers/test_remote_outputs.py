"""Markers, consolidated metadata and interrupted copies in an object store."""

import numpy as np
import pytest
import zarr
from s3fs import S3FileSystem

import streampca as sp
from tests.filesystem.test_s3 import X, bucket, pytestmark, server  # noqa: F401

MODEL = sp.pca(X)


def test_only_marked_objects_are_replaced(bucket):  # noqa: F811
    root, fs, options = bucket
    fs.pipe_file(f"{root}/s.parquet", b"unrelated")
    for name in "x.zarr", "s.parquet":
        with pytest.raises(sp.StreamPCAError, match="no streampca marker"):
            MODEL.transform(X, f"{root}/{name}", **options)
        MODEL.transform(X, f"{root}/{name}", overwrite=True, **options)
        MODEL.transform(X[:5], f"{root}/{name}", **options)
    with pytest.raises(sp.StreamPCAError, match="also an input"):
        MODEL.transform(f"{root}/x.zarr", f"s3a{root[2:]}/x.zarr", **options)
    names = [path.partition("/")[2] for path in fs.find(root)]
    assert names == ["s.parquet", "x.zarr/c/0/0", "x.zarr/zarr.json"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")
def test_rerun_completes_interrupted_copy_into_group(bucket, monkeypatch):  # noqa: F811
    root, fs, options = bucket
    zarr.consolidate_metadata(zarr.open_group(f"{root}/group", mode="w", **options).store)
    copy_object = S3FileSystem._cp_file

    async def copy_all_but_metadata(self, source, target, **keywords):
        if target.endswith("zarr.json"):
            raise OSError("connection lost")
        await copy_object(self, source, target, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(S3FileSystem, "_cp_file", copy_all_but_metadata)
        with pytest.raises(sp.StreamPCAError, match="connection lost"):
            MODEL.transform(X, f"{root}/group/scores", **options)
    MODEL.transform(X, f"{root}/group/scores", **options)
    group = zarr.open_consolidated(f"{root}/group", mode="r", **options)
    np.testing.assert_allclose(group["scores"][...], MODEL.transform(X), atol=1e-12)
    assert [path for path in fs.find(root) if "/." in path or "incomplete" in path] == []
