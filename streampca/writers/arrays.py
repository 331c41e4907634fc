"""Scores as a .npy file or a Zarr array, which tasks write in parallel."""

import io
from abc import abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.filesystem.atomic import replace_file, sync_path, translate_write_errors
from streampca.filesystem.location import Location
from streampca.filesystem.markers import MARKER_KEY
from streampca.writers.base import Fragment, InputScores, OutputLayout, ScoreWriter
from streampca.writers.zarr_groups import (
    choose_dimension_names,
    iterate_parent_groups,
    update_consolidated_metadata,
)

_ZARR_METADATA_NAMES = ("zarr.json", ".zarray", ".zattrs")


class ArrayWriter(ScoreWriter):
    """Tasks write whole chunks of ``chunk_rows`` rows. The driver writes the shared chunks."""

    def __init__(
        self, output: Location, column_count: int, dtype: np.dtype[Any], layout: OutputLayout
    ) -> None:
        super().__init__(output, column_count, dtype, layout)
        # The current size of a resizable array, used for streams. None if the size is fixed.
        self._grown_rows: int | None = None
        self._pending: list[Fragment] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pending": []}

    @property
    def chunk_rows(self) -> int:
        return 1

    def create(self, row_count: int | None) -> None:
        self._grown_rows = 0 if row_count is None else None
        with translate_write_errors(self.output):
            self._create_array(row_count or 0)

    def write_partition(self, first_row: int, inputs: Iterable[InputScores]) -> list[Fragment]:
        fragments, buffered, row_count = [], [], 0
        blocks = chain.from_iterable(scores.blocks for scores in inputs)
        for block in chain(blocks, [None]):
            if block is not None:
                buffered.append(block)
                row_count += len(block)
                if row_count * block.itemsize * self.column_count < 2 * self.layout.chunk_bytes:
                    continue
            # The part of the buffer that consists of whole chunks.
            start = -first_row % self.chunk_rows
            stop = row_count - (first_row + row_count) % self.chunk_rows
            if start < stop:
                scores = np.concatenate(buffered)
                self._write_rows(first_row + start, scores[start:stop])
                if start:
                    fragments.append(Fragment(first_row, scores[:start].copy()))
                buffered = [scores[stop:].copy()]
                first_row, row_count = first_row + stop, row_count - stop
        if row_count:
            fragments.append(Fragment(first_row, np.concatenate(buffered)))
        return fragments

    def write_fragments(self, fragments: list[Fragment]) -> None:
        """Adjacent fragments are joined, so that a chunk is not rewritten for each."""
        for fragment in fragments:
            if self._pending and fragment.first_row != _get_stop(self._pending[-1]):
                self._flush_pending()
            self._pending.append(fragment)
            if _get_stop(fragment) - self._pending[0].first_row >= max(self.chunk_rows, 1024):
                self._flush_pending()

    def sync(self, row_count: int) -> None:
        self._flush_pending()
        with translate_write_errors(self.output):
            super().sync(row_count)

    @abstractmethod
    def _create_array(self, row_count: int) -> None: ...

    @abstractmethod
    def _resize_array(self, row_count: int) -> None: ...

    @abstractmethod
    def _write_array(self, first_row: int, scores: Array) -> None: ...

    def _flush_pending(self) -> None:
        if pending := self._pending:
            self._write_rows(pending[0].first_row, np.concatenate([f.scores for f in pending]))
        self._pending = []

    def _write_rows(self, first_row: int, scores: Array) -> None:
        self._check_visible()
        with translate_write_errors(self.output):
            if self._grown_rows is not None and first_row + len(scores) > self._grown_rows:
                self._grown_rows = first_row + len(scores)
                self._resize_array(self._grown_rows)
            self._write_array(first_row, scores)


class NpyWriter(ArrayWriter):
    def commit(self) -> None:
        with translate_write_errors(self.output):
            replace_file(self.temporary.path, self.output.path)

    def _create_array(self, row_count: int) -> None:
        with open(self.temporary.path, "wb") as file:
            file.write(self._build_header(row_count))

    def _resize_array(self, row_count: int) -> None:
        self._write_bytes(0, self._build_header(row_count))

    def _write_array(self, first_row: int, scores: Array) -> None:
        offset = len(self._build_header(0)) + first_row * self.column_count * self.dtype.itemsize
        self._write_bytes(offset, scores.data)

    def _sync_rows(self, start: int, stop: int) -> None:
        sync_path(self.temporary.path)

    def _build_header(self, row_count: int) -> bytes:
        # NumPy pads the header so that its length does not depend on the number of rows.
        header, shape = io.BytesIO(), (row_count, self.column_count)
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()

    def _write_bytes(self, offset: int, data: bytes | memoryview) -> None:
        with open(self.temporary.path, "r+b") as file:
            file.seek(offset)
            file.write(data)


class ZarrWriter(ArrayWriter):
    @property
    def chunk_rows(self) -> int:
        return max(1, self.layout.chunk_bytes // (self.column_count * self.dtype.itemsize))

    @property
    def is_directory(self) -> bool:
        return True

    def commit(self) -> None:
        with translate_write_errors(self.output):
            self._replace_directory(self.temporary, _ZARR_METADATA_NAMES)
            update_consolidated_metadata(self.output)
        self.discard()

    def _create_array(self, row_count: int) -> None:
        import zarr

        group = next(iterate_parent_groups(self.output), None)
        sizes = {"sample": row_count or None, "component": self.column_count}
        dims = choose_dimension_names(self.output, group, sizes)
        attributes: dict[str, Any] = {MARKER_KEY: "scores"}
        if group and "encoding-type" in group.attributes:  # An element of an AnnData store.
            attributes |= {"encoding-type": "array", "encoding-version": "0.2.0"}
        # Scores compress poorly, so they get a checksum instead.
        options: dict[str, Any]
        if group and group.zarr_format == 2:  # A group lists only members of its own format.
            attributes["_ARRAY_DIMENSIONS"] = dims
            options = {"zarr_format": 2, "compressors": {"id": "crc32"}}
        else:
            options = {"zarr_format": 3, "compressors": {"name": "crc32c"}, "dimension_names": dims}
        # With NaN as the fill value, a chunk of zeros is stored like any other, and a lost chunk
        # cannot be mistaken for data.
        zarr.create_array(
            self._open_store(),
            shape=(row_count, self.column_count),
            chunks=(min(self.chunk_rows, row_count or self.chunk_rows), self.column_count),
            dtype=self.dtype,
            fill_value=np.nan,
            attributes=attributes,
            overwrite=True,
            **options,
        )

    def _resize_array(self, row_count: int) -> None:
        self._open_array().resize((row_count, self.column_count))

    def _write_array(self, first_row: int, scores: Array) -> None:
        self._open_array()[first_row : first_row + len(scores)] = scores

    def _sync_rows(self, start: int, stop: int) -> None:
        if self.temporary.is_local:
            chunk_indices = range(start // self.chunk_rows, -(-stop // self.chunk_rows))
            chunk_keys = (key for index in chunk_indices for key in (f"c/{index}/0", f"{index}.0"))
            for key in chain(_ZARR_METADATA_NAMES, chunk_keys):
                with suppress(FileNotFoundError):
                    sync_path((self.temporary / key).path)

    def _open_store(self) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.temporary.is_local:
            return LocalStore(self.temporary.path)
        return FsspecStore.from_mapper(self.temporary.fs.get_mapper(self.temporary.path))

    def _open_array(self) -> Any:
        import zarr

        return zarr.open_array(self._open_store(), mode="r+")


def _get_stop(fragment: Fragment) -> int:
    return fragment.first_row + len(fragment.scores)
