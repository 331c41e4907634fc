"""Scores as Parquet or CSV, in one file or in a directory with a file for each input file.

Neither format can be written by several tasks at once. So tasks write Arrow fragments, named by
their first rows, to a hidden directory, and `TableWriter.commit` builds the files from those.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import IO, Any

import numpy as np
import pyarrow as pa

from streampca.array_types import Array
from streampca.batches.rebatcher import Rebatcher
from streampca.errors import StreamPCAError, WriteError
from streampca.filesystem.atomic import (
    sync_path,
    translate_write_errors,
    write_atomically,
)
from streampca.filesystem.location import Location
from streampca.filesystem.markers import FILE_LIST_NAME, MARKER_KEY
from streampca.formatting import format_list
from streampca.writers.base import Fragment, InputScores, OutputLayout, ScoreWriter
from streampca.writers.matrices import escape_formula

# Text that a spreadsheet does not evaluate: most words, and plain numbers with or without a sign.
_SAFE_TEXT_PATTERN = r"^[\pL\pN]|^[+-][0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


class TableWriter(ScoreWriter):
    """``names`` are those of the scores. For a directory, ``files`` has a path for each input."""

    def __init__(
        self,
        output: Location,
        dtype: np.dtype[Any],
        layout: OutputLayout,
        names: list[str],
        suffix: str,
        files: list[str] | None,
    ) -> None:
        super().__init__(output, len(names), dtype, layout)
        self._names, self._suffix, self._files, self._row_count = names, suffix, files, 0

    def __getstate__(self) -> dict[str, Any]:
        # Tasks do not need the list, which can be long.
        return vars(self) | {"_files": None}

    @property
    def is_directory(self) -> bool:
        return self._files is not None

    @property
    def members(self) -> list[str]:
        return self._files or []

    def create(self, row_count: int | None) -> None:
        with translate_write_errors(self.output):
            self.temporary.fs.makedirs(self.temporary.path, exist_ok=True)
        self.resume(0)

    def _list_fragments(self) -> list[tuple[int, int, str]]:
        """Return the first row, input index and path of each fragment, in row order."""
        paths = self.temporary.fs.find(self.temporary.path, maxdepth=1)
        names = ((path.rpartition("/")[2].split("."), path) for path in paths)
        return sorted((int(name[0]), int(name[1]), path) for name, path in names)

    def resume(self, row_count: int) -> None:
        super().resume(row_count)
        with translate_write_errors(self.output):
            if uncommitted_paths := [
                path for first_row, _, path in self._list_fragments() if first_row >= row_count
            ]:
                self.temporary.fs.rm(uncommitted_paths)

    def _build_table(self, scores: Array, kept: Any) -> Any:
        names, columns = self._names, list(np.ascontiguousarray(scores.T))
        if kept is None:
            return pa.table(columns, names)
        if duplicates := [repr(name) for name in names if name in kept.column_names]:
            raise StreamPCAError(
                f"keep names {format_list(duplicates)}, which is also the name of a score. "
                "Rename the column, or remove it from keep."
            )
        if self._suffix in (".csv", ".tsv"):
            for name, column in zip(kept.column_names, kept.columns, strict=True):
                if pa.types.is_nested(column.type):
                    raise StreamPCAError(
                        f"Column {name!r} holds {column.type}, which CSV cannot store. "
                        "Write Parquet, or remove the column from keep."
                    )
        return pa.table([*kept.columns, *columns], [*kept.column_names, *names])

    def write_partition(self, first_row: int, inputs: Iterable[InputScores]) -> list[Fragment]:
        self._check_visible()
        for input_index, same_input in groupby(inputs, lambda scores: scores.input_index):
            tables = chain.from_iterable(map(self._build_tables, same_input))
            first_row = self._write_staged(first_row, input_index, tables)
        return []

    def _build_tables(self, scores: InputScores) -> Iterator[Any]:
        kept = scores.kept_tables and Rebatcher(scores.kept_tables, pa.concat_tables)
        for block in filter(len, scores.blocks):
            yield self._build_table(block, kept.take_rows(len(block)) if kept else None)

    def _write_staged(self, first_row: int, input_index: int, tables: Iterator[Any]) -> int:
        """Stage an input's rows, which start at ``first_row``, and return the next row index."""
        for schema, same_schema in groupby(tables, lambda table: table.schema):
            path = (self.temporary / f"{first_row}.{input_index}.arrows").path
            with ExitStack() as stack:
                with translate_write_errors(self.output):
                    writer = pa.ipc.new_stream(
                        stack.enter_context(self._open_file(path, "wb")), schema
                    )
                # This loop also reads the input, whose errors must not become write errors.
                for table in same_schema:
                    with translate_write_errors(self.output):
                        writer.write(table)
                    first_row += len(table)
                with translate_write_errors(self.output):
                    writer.close()
                    stack.close()
        return first_row

    def _open_file(self, path: str, mode: str) -> Any:
        return (
            pa.OSFile(path, mode) if self.temporary.is_local else self.temporary.fs.open(path, mode)
        )

    def _sync_rows(self, start: int, stop: int) -> None:
        if self.temporary.is_local:
            with translate_write_errors(self.output):
                for first_row, _, path in self._list_fragments():
                    if start <= first_row < stop:
                        sync_path(path)

    def finish(self, row_count: int) -> None:
        self._row_count = row_count

    def commit(self) -> None:
        with translate_write_errors(self.output):
            fragments = self._list_fragments()
            schema = self._unify_schemas(path for _, _, path in fragments)
            stops = [*(first_row for first_row, _, _ in fragments), self._row_count]
            if stops[0]:
                raise self._create_missing_rows_error()
            parts: dict[int, list[tuple[str, int]]] = {}
            for (first_row, input_index, path), stop in zip(fragments, stops[1:], strict=True):
                parts.setdefault(input_index, []).append((path, stop - first_row))
            if self._files is None:
                with write_atomically(self.output) as file:
                    self._write_file(file, schema, chain(*parts.values()))
            else:
                self._write_directory(self._files, schema, parts)
        self.discard()

    def _write_directory(self, files: list[str], schema: Any, parts: dict[int, Any]) -> None:
        directory, fs = self.temporary / "files", self.temporary.fs
        for input_index, name in enumerate(files):
            path = (directory / name).path
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            with fs.open(path, "wb") as file:
                self._write_file(file, schema, parts.get(input_index, ()))
        fs.pipe_file((directory / FILE_LIST_NAME).path, json.dumps(files).encode())
        if self.output.is_local:
            for name in [*files, FILE_LIST_NAME]:
                sync_path((directory / name).path)
        self._replace_directory(directory, [FILE_LIST_NAME])

    def _unify_schemas(self, paths: Iterable[str]) -> Any:
        """Find a common schema, since a kept column's type may differ between inputs."""
        schemas: dict[Any, None] = {}
        for path in paths:
            with self._open_file(path, "rb") as file:
                schemas[pa.ipc.open_stream(file).schema] = None
        try:
            empty = self._build_table(np.empty((0, self.column_count), self.dtype), None).schema
            return pa.unify_schemas([*schemas] or [empty], promote_options="permissive")
        except pa.ArrowException as error:
            raise StreamPCAError(
                f"The columns to keep differ between the inputs: {error}"
            ) from None

    def _create_missing_rows_error(self) -> WriteError:
        return WriteError(
            f"Rows are missing from the temporary files of {self.output.label}. Delete the "
            "checkpoint, if there is one, and run again."
        )

    def _read_row_groups(self, schema: Any, parts: Iterable[tuple[str, int]]) -> Iterator[Any]:
        """Yield the fragments' rows in tables of the size of a Parquet row group."""
        batches, buffered_bytes = [], 0
        for path, remaining_rows in parts:
            with self._open_file(path, "rb") as file:
                for batch in pa.ipc.open_stream(file):
                    try:
                        batches.append(batch if batch.schema == schema else batch.cast(schema))
                    except pa.ArrowException as error:
                        raise StreamPCAError(f"A kept column has no common type: {error}") from None
                    remaining_rows, buffered_bytes = (
                        remaining_rows - len(batch),
                        buffered_bytes + batch.nbytes + 2**12,
                    )
                    if buffered_bytes >= 4 * self.layout.chunk_bytes:
                        yield pa.Table.from_batches(batches)
                        batches, buffered_bytes = [], 0
            if remaining_rows:
                raise self._create_missing_rows_error()
        if batches:
            yield pa.Table.from_batches(batches)

    def _write_file(self, file: IO[bytes], schema: Any, parts: Iterable[tuple[str, int]]) -> None:
        tables = self._read_row_groups(schema, parts)
        if self._suffix in (".csv", ".tsv"):
            _write_csv(file, schema, tables, "," if self._suffix == ".csv" else "\t")
            return
        import pyarrow.parquet as pq

        # Scores rarely repeat, so only kept columns are dictionary-encoded.
        kept_names = schema.names[: -self.column_count]
        with pq.ParquetWriter(
            file, schema, use_dictionary=kept_names, write_page_checksum=True
        ) as out:
            for table in tables:
                out.write_table(table)
            out.add_key_value_metadata({MARKER_KEY: "scores"})


def _write_csv(file: IO[bytes], schema: Any, tables: Iterable[Any], delimiter: str) -> None:
    from pyarrow import csv

    names = list(map(escape_formula, schema.names))
    for index, table in enumerate(chain([schema.empty_table()], tables)):
        options = csv.WriteOptions(include_header=not index, delimiter=delimiter)
        try:
            csv.write_csv(
                pa.table(list(map(_prepare_csv_column, table.columns)), names), file, options
            )
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise StreamPCAError(f"A kept column cannot be written as text: {error}") from None


def _prepare_csv_column(column: Any) -> Any:
    """Cast ``column`` to a type that CSV supports, and escape spreadsheet formulas."""
    import pyarrow.compute as pc

    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    if not ("string" in str(column.type) or "binary" in str(column.type)):
        return column
    text = column.cast(pa.string()).combine_chunks()
    is_unsafe = pc.invert(pc.match_substring_regex(text, _SAFE_TEXT_PATTERN)).fill_null(False)
    escaped = pa.array(map(escape_formula, text.filter(is_unsafe).to_pylist()), pa.string())
    return pc.replace_with_mask(text, is_unsafe, escaped)
