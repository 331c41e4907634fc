"""A job: which rows and columns of which sources to read, and with which weights."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from streampca.array_types import IndexArray
from streampca.errors import InvalidValueError, StreamPCAError, add_missing_markers
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.features import Features
from streampca.schema.row_set import RowSet
from streampca.schema.times import TimeSteps
from streampca.sources.base import Source
from streampca.sources.capabilities import GraphBacked, implements, replace_info
from streampca.sources.discovery import BatchStream
from streampca.sources.version_tokens import SourceVersion
from streampca.stats.preprocessing import PreprocessingPipeline
from streampca.stats.settings import Settings


class WeightSource(NamedTuple):
    """The weight of row r of the data is in row ``r + row_shift`` of ``source``."""

    source: Source
    columns: IndexArray | None
    row_shift: int


class InputSlice(NamedTuple):
    """Some rows of a `JobInput`, as a task receives them. ``weights`` has matching rows."""

    input_index: int
    source: Source
    columns: IndexArray | None
    rows: RowSet
    weights: tuple[InputSlice, ...] = ()
    fill_data_columns: frozenset[int] | None = None
    preprocessing: PreprocessingPipeline | None = None
    kept_columns: tuple[int, ...] = ()
    checksum_start: int = sys.maxsize
    tail_start: int = sys.maxsize


@dataclass(frozen=True)
class JobInput:
    """One source of a job."""

    input_index: int
    source: Source
    columns: IndexArray | None
    # The rows that the user selected, including those of other parts and of earlier runs.
    requested_rows: RowSet
    # The rows to read in this run.
    rows: RowSet
    weights: tuple[WeightSource, ...] = ()
    # Not None if the rows are newly appended, so that more fill values are suspect.
    fill_data_columns: frozenset[int] | None = None
    preprocessing: PreprocessingPipeline | None = None
    # The columns that are copied to the output with the scores.
    kept_columns: tuple[int, ...] = ()
    # The listing of the source, taken before any row is read.
    version: SourceVersion | None = None
    # Whether every row gets a checksum, and not only those from ``tail_start`` on.
    records_checksums: bool = False

    @property
    def tail_start(self) -> int:
        """The first row of the partial last chunk, which the next append rewrites."""
        return self.version.get_tail_start(self.rows.stop) if self.version else sys.maxsize

    def slice_rows(self, start: int, stop: int) -> InputSlice:
        tail_start = self.tail_start
        rows = self.rows.clip(start, stop)
        weights = tuple(
            InputSlice(self.input_index, source, columns, weight_rows)
            for source, columns, row_shift in self.weights
            if (weight_rows := rows.shift(row_shift).clip(0, source.info.row_count))
        )
        return InputSlice(
            self.input_index,
            self.source,
            self.columns,
            rows,
            weights,
            self.fill_data_columns,
            self.preprocessing,
            self.kept_columns,
            0 if self.records_checksums else tail_start,
            tail_start,
        )


@dataclass(frozen=True)
class Job:
    """For a ``stream``, ``inputs`` holds only the first batch, which represents the others."""

    inputs: list[JobInput]
    features: Features
    settings: Settings
    part: tuple[int, int] | None = None
    stream: Iterator[InputSlice] | None = None
    # The listed directories and globs, and the files behind lazy inputs.
    dependencies: tuple[str, ...] = ()
    # The time steps of the batches that ``stream`` has yielded.
    stream_times: list[TimeSteps] = field(default_factory=list)

    @cached_property
    def row_count(self) -> int | None:
        """The number of rows to read, if it is known in advance."""
        if self.stream or not all(each.source.info.has_row_counts for each in self.inputs):
            return None
        return sum(each.rows.count for each in self.inputs)

    @cached_property
    def max_batch_rows(self) -> int:
        return max(each.source.info.max_batch_rows for each in self.inputs)

    @cached_property
    def sources(self) -> list[Source]:
        """Every source once, including those of the weights."""
        sources = {id(each.source): each.source for each in self.inputs}
        sources |= {id(w.source): w.source for each in self.inputs for w in each.weights}
        return list(sources.values())

    @cached_property
    def is_on_device(self) -> bool:
        """Whether any input is a PyTorch or CuPy array."""
        return any(each.source.info.is_on_device for each in self.inputs)

    @cached_property
    def graph_sources(self) -> list[Source]:
        """The sources whose rows are computed by Dask tasks."""
        return [source for source in self.sources if _is_graph_backed(source)]

    @property
    def label(self) -> str:
        if self.stream:
            return BatchStream.label
        others = f" and {len(self.inputs) - 1:,} more" if len(self.inputs) > 1 else ""
        return self.inputs[0].source.info.label + others

    def describe_invalid_value(self, error: InvalidValueError) -> Exception:
        """Create the error for a value that a merge of this job's results found."""
        markers = {source.info.label: source.info.missing_markers for source in self.sources}
        return add_missing_markers(self.features.describe_invalid_value(error), markers)

    def list_locations(self) -> list[str]:
        """The paths and URLs that the job reads, which an output must not replace."""
        infos = (source.info for source in self.sources)
        paths = [path for info in infos for path in (info.location, *info.dependencies) if path]
        return [*paths, *self.dependencies]

    def limit_batch_rows(self, max_rows: int) -> Job:
        """The same job, with at most ``max_rows`` in a batch of each dense, unchunked source."""
        chunks = ChunkBoundaries(max_rows)
        limited = {
            id(source): replace_info(source, chunks=chunks)
            for source in self.sources
            if (info := source.info).max_batch_rows > max_rows
            and not info.is_chunked
            and info.schema.density is None
        }
        return self.replace_sources(limited)

    def replace_sources(self, by_id: Mapping[int, Source]) -> Job:
        """The same job, with a replacement for each source whose ``id`` is in ``by_id``."""

        def replace_input(original: JobInput) -> JobInput:
            weights = tuple(
                w._replace(source=by_id.get(id(w.source), w.source)) for w in original.weights
            )
            source = by_id.get(id(original.source), original.source)
            return replace(original, source=source, weights=weights)

        return replace(self, inputs=list(map(replace_input, self.inputs))) if by_id else self

    def check_persistent(self, purpose: str) -> None:
        """Raise unless every input has a location, by which a later run can identify it."""
        for job_input in self.inputs:
            info = job_input.source.info
            if self.stream or info.location is None:
                raise StreamPCAError(
                    f"{purpose} needs data that is stored at a path or URL, so that a later run "
                    f"can identify it, but {self.label if self.stream else info.label} is not. A "
                    "custom Source must set SourceInfo.location."
                )


def _is_graph_backed(source: Source) -> bool:
    return implements(source, GraphBacked)
