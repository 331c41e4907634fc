"""The ``weights`` option, as sources that are read alongside the data."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from streampca.array_types import IndexArray
from streampca.errors import StreamPCAError
from streampca.execution.planning.job import WeightSource
from streampca.execution.planning.selection import check_length
from streampca.options import Options
from streampca.schema.features import Features
from streampca.schema.row_set import RowSet
from streampca.sources.arrays.memory import create_array_source
from streampca.sources.base import Source, SourceSchema
from streampca.sources.capabilities import compute_row_counts, prepare_columns, read_stored_batches
from streampca.sources.discovery import SourceOpener, is_in_memory
from streampca.sources.formats import is_instance


@dataclass(frozen=True)
class RowWeights:
    """No weights, the name of a ``column`` of the data, or ``sources`` of one column each."""

    column: str | None = None
    sources: list[Source] = field(default_factory=list)
    # The value of `Settings.weights`.
    description: str | None = None

    @property
    def is_one_stored_array(self) -> bool:
        return len(self.sources) == 1 and self.sources[0].info.location is not None

    @property
    def row_count(self) -> int:
        return sum(source.info.row_count for source in self.sources)

    def check_row_count(self, data_rows: int) -> None:
        if self.sources:
            check_length("weights has", self.row_count, data_rows)

    def can_match_blocks(self, data: list[Source]) -> bool:
        """Whether weights can be paired with rows without computing the sizes of Dask blocks."""
        if not self.sources:
            return True
        infos = [source.info for source in (*data, *self.sources)]
        if len(infos) != 2 or any(info.has_row_counts for info in infos):
            return False
        return infos[0].row_count == infos[1].row_count

    def locate(self, data: Source, first_row: int) -> tuple[WeightSource, ...]:
        """Where the weights of ``data`` are, given that it starts at the job's ``first_row``."""
        if self.column is not None:
            return (WeightSource(data, _resolve_column(data.info.schema, self.column), 0),)
        starts = accumulate((source.info.row_count for source in self.sources), initial=0)
        return tuple(
            WeightSource(source, _get_numeric_column(source), first_row - start)
            for source, start in zip(self.sources, starts, strict=False)
            if -data.info.row_count < first_row - start < source.info.row_count
        )


def open_weights(options: Options, schema: SourceSchema, is_committed: bool = False) -> RowWeights:
    """Open ``options.weights``. ``schema`` is that of the data, whose columns it may name."""
    if (given := options.weights) is None:
        return RowWeights()
    # Without a separator or a suffix, it is a misspelled column name rather than a path.
    names = schema.names
    if isinstance(given, str) and names and (given in names or not set(given) & set("./\\")):
        _resolve_column(schema, given)
        return RowWeights(column=given, description=f"column:{given}")
    if isinstance(given, Iterator):
        given = np.concatenate([np.atleast_1d(batch) for batch in given])
    if is_instance(given, "dask.dataframe", "Series"):
        from streampca.sources.dask.dataframe import defer_shuffled_series

        given = defer_shuffled_series(given)
    if is_in_memory(given) or isinstance(given, int | float):
        sources: list[Source] = [create_array_source(given, "weights", None)]
    else:
        opener = SourceOpener(
            None,
            options.storage_options,
            absent=options.absent or "error",
            is_committed=is_committed,
        )
        sources = list(opener.open(given))
    for source in sources:
        if (column_count := source.info.schema.get_numeric_features().count) != 1:
            raise StreamPCAError(f"weights must be 1-D, but it has {column_count} columns.")
    weights = RowWeights(sources=[prepare_columns(s, _get_numeric_column(s)) for s in sources])
    if weights.is_one_stored_array:
        return replace(weights, description=f"source:{sources[0].info.location}")
    # The digest lets a resumed run detect that its weights differ.
    digest = "" if options.checkpoint is None else _compute_digest(weights.sources)
    return replace(weights, description=f"array:{digest}")


def _resolve_column(schema: SourceSchema, name: str) -> IndexArray:
    return Features.from_count(schema.column_count, schema.names).resolve_columns(name, "weights")


def _get_numeric_column(source: Source) -> IndexArray | None:
    """A table of weights may have an index or labels besides its one numeric column."""
    positions = source.info.schema.get_numeric_features().positions
    return None if positions is None else np.array(positions, np.intp)


def _compute_digest(sources: list[Source]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for source in map(compute_row_counts, sources):
        rows = RowSet.from_bounds(0, source.info.row_count)
        for batch in read_stored_batches(source, rows, _get_numeric_column(source), "fill"):
            digest.update(np.ascontiguousarray(batch.values, np.float64).data)
    return digest.hexdigest()
