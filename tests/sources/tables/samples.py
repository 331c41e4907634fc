"""Sample tables, and functions that convert them to each file format and frame library."""

import gzip
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import create_rows

X = create_rows(900, 4)
NAMES = ["a", "b", "c", "d"]
IDS = [f"r{row}" for row in range(len(X))]


def create_table(x=X, ids=IDS):
    return pa.table({"id": ids[: len(x)], **dict(zip(NAMES, x.T, strict=True))})


def create_list_table(x=X, list_type=None):
    vectors = pa.array(x.tolist(), list_type or pa.list_(pa.float64()))
    return pa.table({"id": np.arange(len(x)), "emb": vectors, "text": IDS[: len(x)]})


def split_weights(x):
    """The features and the weights that ``weights="b"`` selects."""
    return x[:, [0, 2, 3]], x[:, 1]


def write_ipc(data, path, create_writer=pa.ipc.new_file, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with create_writer(str(path), data.schema, options=options) as writer:
        writer.write_table(data, max_chunksize=100)


def write_csv(data, path):
    text = data.to_pandas().to_csv(index=False).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


WRITERS = {
    "t.parquet": partial(pq.write_table, row_group_size=100),
    "one_group.parquet": pq.write_table,
    "t.arrow": write_ipc,
    "zstd.feather": partial(write_ipc, compression="zstd"),
    "t.arrows": partial(write_ipc, create_writer=pa.ipc.new_stream),
    "lz4.arrows": partial(write_ipc, create_writer=pa.ipc.new_stream, compression="lz4"),
    "t.csv": write_csv,
    "t.csv.gz": write_csv,
}
FRAME_FACTORIES = {
    "arrow": lambda data: pa.concat_tables([data.slice(0, 7), data.slice(7)]),
    "batch": lambda data: data.combine_chunks().to_batches()[0],
    "pandas": lambda data: data.to_pandas(),
    "pandas on arrow": lambda data: data.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
}
