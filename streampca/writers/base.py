"""The base class of score writers, which replace an output only with a complete one."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array
from streampca.errors import WriteError
from streampca.filesystem.location import Location
from streampca.filesystem.markers import INCOMPLETE_NAME
from streampca.filesystem.temporary import create_tag, get_temporary, replace_directory

_MAX_CHUNK_BYTES = 2**22


def get_chunk_bytes(memory_limit: int) -> int:
    return min(_MAX_CHUNK_BYTES, memory_limit // 64)


class OutputLayout(NamedTuple):
    """What a resumed run needs in order to find and extend the temporary output."""

    tag: str
    chunk_bytes: int

    @staticmethod
    def create(memory_limit: int) -> OutputLayout:
        return OutputLayout(create_tag(), get_chunk_bytes(memory_limit))


class Fragment(NamedTuple):
    """Scores that a task returns to the driver."""

    first_row: int
    scores: Array


class InputScores(NamedTuple):
    """The scores of some rows of one input, and Arrow tables of their kept columns, if any."""

    input_index: int
    blocks: Iterator[Array]
    kept_tables: Iterator[Any] | None


class ScoreWriter(ABC):
    """Builds the output at ``temporary``, a hidden location. Tasks call only `write_partition`."""

    def __init__(
        self, output: Location, column_count: int, dtype: np.dtype[Any], layout: OutputLayout
    ) -> None:
        self.output, self.column_count, self.dtype = output.resolve_links(), column_count, dtype
        self.layout = layout
        self.temporary = get_temporary(self.output, layout.tag, "scores")
        self._synced_rows = 0

    @property
    def is_directory(self) -> bool:
        return False

    @property
    def members(self) -> Sequence[str]:
        """The relative paths of the tables in a directory output."""
        return ()

    @abstractmethod
    def create(self, row_count: int | None) -> None:
        """Create the temporary output. ``row_count`` is None for a stream."""

    def resume(self, row_count: int) -> None:
        """Continue the temporary output after ``row_count`` rows, ignoring any later ones."""
        self._synced_rows = row_count

    @abstractmethod
    def write_partition(self, first_row: int, inputs: Iterable[InputScores]) -> list[Fragment]:
        """Write consecutive rows, and return those that only the driver can write safely."""

    def write_fragments(self, fragments: list[Fragment]) -> None:  # noqa: B027
        """Write what `write_partition` returned. The driver calls this in row order."""

    def sync(self, row_count: int) -> None:
        """Make the first ``row_count`` rows durable."""
        self._sync_rows(self._synced_rows, row_count)
        self._synced_rows = row_count

    def finish(self, row_count: int) -> None:
        """Called once all ``row_count`` rows are written."""
        self.sync(row_count)

    @abstractmethod
    def commit(self) -> None:
        """Replace the output with the temporary output."""

    def discard(self) -> None:
        with suppress(Exception):
            self.temporary.fs.rm(self.temporary.path, recursive=True)

    @abstractmethod
    def _sync_rows(self, start: int, stop: int) -> None: ...

    def _check_visible(self) -> None:
        if self.temporary.is_local and not os.path.exists(self.temporary.path):
            raise WriteError(
                f"This worker cannot see the directory of {self.output.label}. On a cluster, write "
                "to a shared file system or an object store."
            )

    def _replace_directory(self, finished: Location, metadata_names: Sequence[str]) -> None:
        """Move ``finished`` to the output. Readers need ``metadata_names`` to open it."""
        if self.output.is_local:
            replace_directory(finished.path, self.output, self.layout.tag)
            return
        # Object stores cannot rename. Metadata is deleted first and copied last, so that a partial
        # copy cannot be opened. Meanwhile, a flag marks the output as replaceable.
        fs, flag_path = self.output.fs, (self.output / INCOMPLETE_NAME).path

        def list_objects(root: Location) -> list[list[str]]:
            paths = [path for path in fs.find(root.path) if path != flag_path]
            metadata = {(root / name).path for name in metadata_names}.intersection(paths)
            return [*filter(None, ([*metadata], [path for path in paths if path not in metadata]))]

        fs.pipe_file(flag_path, b"{}")
        for paths in list_objects(self.output):
            fs.rm(paths)
        for paths in reversed(list_objects(finished)):
            fs.copy(paths, [self.output.path + path.removeprefix(finished.path) for path in paths])
        fs.rm_file(flag_path)
