"""Decoding the stored bytes of one Zarr chunk.

The common codecs are called directly, on the reading thread. The rest of a pipeline is passed to
zarr-python, as an array of one chunk.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.buffer import cpu

from streampca.array_types import Array
from streampca.errors import StreamPCAError
from streampca.linalg.buffers import ScratchBuffer

type Json = dict[str, Any]
_DIRECTLY_DECODED = {"zstd", "blosc", "gzip", "crc32c"}


def _decode_blosc(data: Any, out: Array | None = None) -> Any:
    # Blosc trusts the length in its header, and would read past the end of a truncated chunk.
    view = np.frombuffer(data, np.uint8)
    if len(view) < 16 or int.from_bytes(view[12:16].tobytes(), "little") > len(view):
        raise ValueError("it is shorter than the length in its Blosc header")
    fits = out is not None and int.from_bytes(view[4:8].tobytes(), "little") == len(out)
    return numcodecs.Blosc().decode(data, out if fits else None)


def _decode_zstd(data: Any, out: Array | None = None) -> Any:
    # numcodecs does not report how much of `out` it filled, so the header's size must match.
    fits = out is not None and _parse_zstd_size(bytes(data[:18])) == len(out)
    return numcodecs.Zstd().decode(data, out if fits else None)


def _parse_zstd_size(header: bytes) -> int | None:
    """The decoded size that a frame declares (RFC 8878, section 3.1.1.1)."""
    if len(header) < 18 or header[:4] != b"\x28\xb5\x2f\xfd" or (flags := header[4]) >> 6 < 2:
        return None
    start = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3]
    return int.from_bytes(header[start : start + (1 << (flags >> 6))], "little")


_DECODERS_WITH_OUTPUT = {"blosc": _decode_blosc, "zstd": _decode_zstd}


def _create_decode_step(config: Json) -> Callable[..., Any]:
    if config["id"] == "pickle":
        raise StreamPCAError(
            "The array uses the pickle codec, which can execute arbitrary code when it is read. "
            "Rewrite the array with another codec."
        )
    step: Callable[[Any], Any] = numcodecs.get_codec(config).decode
    return _DECODERS_WITH_OUTPUT.get(config["id"], step)


class ChunkDecoder:
    """Decodes chunks encoded by ``codecs`` (v3) or, if that is None, as ``metadata`` says (v2)."""

    def __init__(self, metadata: Json, dtype: np.dtype[Any], codecs: list[Json] | None) -> None:
        self._metadata = metadata
        self._steps: list[Callable[..., Any]] = []
        # The order of the axes in storage, if they are transposed.
        self._axis_order: list[int] | None = None
        # The codecs that zarr-python decodes after `_steps`.
        self._delegated_codecs: list[Json] = []
        self._dtype = self._parse_v2() if codecs is None else self._parse_v3(dtype, codecs)
        self._can_decode_into_buffer = not self._delegated_codecs and any(
            step in _DECODERS_WITH_OUTPUT.values() for step in self._steps[-1:]
        )
        # Whether a chunk is a shard that has to be decoded whole, because other codecs wrap it.
        self.decodes_shards = any(
            codec["name"] == "sharding_indexed" for codec in self._delegated_codecs
        )

    def _parse_v2(self) -> np.dtype[Any]:
        """Set up the pipeline, and return the stored dtype."""
        metadata = self._metadata
        configs = [metadata.get("compressor"), *reversed(metadata.get("filters") or [])]
        self._steps = [_create_decode_step(config) for config in configs if config]
        if metadata["order"] == "F":
            self._axis_order = list(reversed(range(len(metadata["shape"]))))
        dtype: np.dtype[Any] = np.dtype(metadata["dtype"])
        return dtype

    def _parse_v3(self, dtype: np.dtype[Any], codecs: list[Json]) -> np.dtype[Any]:
        """Set up the pipeline, and return the stored dtype."""
        codecs = [{"name": codec} if isinstance(codec, str) else codec for codec in codecs]
        for codec in codecs:
            # zarr-python would report a missing codec only on decoding, as if a chunk were corrupt.
            if (name := codec["name"]).startswith("numcodecs."):
                codec_id = name.removeprefix("numcodecs.")
                _create_decode_step({**codec.get("configuration", {}), "id": codec_id})
        while codecs[-1]["name"] in _DIRECTLY_DECODED:
            self._steps.append(_create_decode_step({"id": codecs.pop()["name"]}))
        names = [codec["name"] for codec in codecs]
        if names == ["transpose", "bytes"]:
            self._axis_order = list(codecs[0]["configuration"]["order"])
        elif names != ["bytes"]:
            self._delegated_codecs = codecs
        endian = codecs[-1].get("configuration", {}).get("endian")
        return dtype.newbyteorder(">" if endian == "big" else "<")

    def decode_chunk(
        self, data: Any, shape: tuple[int, ...], buffer: ScratchBuffer | None = None
    ) -> Array:
        """The result may be a view of ``data`` or of ``buffer``."""
        expected_bytes = math.prod(shape) * self._dtype.itemsize
        for number, step in enumerate(self._steps, 1):
            if buffer and self._can_decode_into_buffer and number == len(self._steps):
                data = step(data, buffer.take(expected_bytes))
            else:
                data = step(data)
        if self._delegated_codecs:
            return self._decode_with_zarr(data, shape, self._metadata["fill_value"])
        raw = data.ravel("A") if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
        if raw.nbytes != expected_bytes:
            raise ValueError(f"it decodes to {raw.nbytes:,} bytes, not {expected_bytes:,}")
        values = raw.view(self._dtype)
        if (order := self._axis_order) is None:
            return values.reshape(shape)
        return values.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())

    def find_absent_values(self, data: Any, decoded: Array) -> Array:
        """For `decodes_shards`: the mask of the values of ``decoded`` in absent inner chunks."""
        for step in self._steps:
            data = step(data)
        # Only the values that are not stored change with the fill value.
        other_fill = not self._metadata["fill_value"]
        fill_value = other_fill if decoded.dtype == bool else int(other_fill)
        differs = self._decode_with_zarr(data, decoded.shape, fill_value) != decoded
        is_absent: Array = differs & (decoded == decoded)
        return is_absent

    def _decode_with_zarr(self, data: Any, shape: tuple[int, ...], fill_value: object) -> Array:
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": shape,
            "data_type": self._metadata["data_type"],
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": fill_value,
            "codecs": self._delegated_codecs,
        }
        files = {"zarr.json": json.dumps(metadata).encode(), "c" + "/0" * len(shape): bytes(data)}
        store = zarr.storage.MemoryStore(
            {key: cpu.Buffer.from_bytes(value) for key, value in files.items()}, read_only=True
        )
        return np.asarray(zarr.open_array(store, mode="r", zarr_format=3)[...])
