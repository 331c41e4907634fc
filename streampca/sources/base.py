"""The `Source` protocol: a table of known size whose rows can be read in any order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from streampca.array_types import IndexArray
from streampca.schema.chunks import ChunkBoundaries
from streampca.schema.features import Features
from streampca.schema.grid import Grid
from streampca.schema.quantity import UNKNOWN_QUANTITY, Quantity
from streampca.schema.row_set import RowSet
from streampca.schema.samples import SampleAxes
from streampca.schema.table import TableSchema
from streampca.schema.times import TimeSteps


class Batch(NamedTuple):
    """Rows ``start:stop`` of a source. ``values`` is valid until the next batch is requested.

    ``values`` is a 2-D array, a CSR array from `build_csr_rows`, or None for an absent chunk.
    """

    start: int
    stop: int
    values: Any


@runtime_checkable
class Source(Protocol):
    """A reader of one table. `streampca.sources.capabilities` has the optional protocols.

    Implement it as a frozen dataclass: ``copy.replace(source, info=...)`` is how labels are
    attached and batches shortened. Several threads may read it at once.
    """

    @property
    def info(self) -> SourceInfo:
        """Everything that the planner needs, known without reading any row."""

    def read_batches(self, rows: RowSet, columns: IndexArray | None) -> Iterator[Batch]:
        """Yield disjoint batches, in order, that cover ``rows`` and may include other rows.

        A batch has the ``columns`` (None: all) in the order given, and at most
        ``info.chunks.max_size`` rows.
        """


@dataclass(frozen=True, slots=True)
class SourceSchema:
    """The columns of a source."""

    column_count: int
    dtype: np.dtype[Any]
    names: tuple[str, ...] | None = None
    grid: Grid | None = None
    # The fraction of values that are stored, if batches are sparse.
    density: float | None = None
    # The stored fields, if the source has columns of several types.
    table: TableSchema | None = None
    # The columns used by default, if the format excludes some (such as antibody counts).
    default_features: Features | None = None
    # Names that stand for several columns, such as AnnData's boolean `var` columns.
    column_groups: Mapping[str, IndexArray] | None = None
    quantity: Quantity = UNKNOWN_QUANTITY

    def get_numeric_features(self) -> Features:
        """The columns used when the user selects none."""
        if self.table is not None:
            return self.table.numeric_features
        return self.default_features or Features.from_count(self.column_count, self.names)

    def get_default_features(self, excluded: IndexArray, label: str) -> Features:
        """The same, given that excluding a table's list column makes its other columns eligible."""
        if self.table is not None:
            return self.table.get_default_features(excluded, label)
        return self.get_numeric_features()

    def get_column_group(self, name: str) -> IndexArray | None:
        """The columns that ``name`` stands for, if it names a stored mask or a list column."""
        if self.column_groups is not None:
            return self.column_groups.get(name)
        return None if self.table is None else self.table.get_column_group(name)


@dataclass(frozen=True, slots=True)
class ReadCost:
    """Estimates that only decide how a job is partitioned."""

    # The fixed cost of reading one chunk row.
    seconds_per_chunk: float = 2e-5
    # The decoded size of a row, if it does not follow from the schema.
    row_bytes: float | None = None


@dataclass(frozen=True, slots=True)
class SourceInfo:
    """The immutable description of a source. ``label`` is its name in messages."""

    label: str
    row_count: int
    schema: SourceSchema
    chunks: ChunkBoundaries
    cost: ReadCost = ReadCost()
    # The canonical path or URL that identifies it in a manifest. None for data in memory.
    location: str | None = None
    # Paths that it reads but is not identified by, such as the file behind a memory map.
    dependencies: tuple[str, ...] = ()
    # The dimensions and coordinates of its rows. Never sent to a worker.
    sample_axes: SampleAxes | None = None
    # The value that an unwritten row reads as, if such rows can be read.
    fill_value: float | None = None
    # The rows that a model was fitted to, which are not newly appended even for a new cursor.
    fitted_row_count: int = 0
    # Whether a chunk is decoded whole. If not, `chunks` is only a batch size, which may be reduced.
    is_chunked: bool = False
    # Whether another process can read it without being sent the data.
    is_portable: bool = False
    # If false, `row_count` and `chunks` count Dask blocks, whose sizes are not known yet.
    has_row_counts: bool = True
    # Whether it is on a device with its own parallelism, so that one worker is enough.
    is_on_device: bool = False
    # Whether a writer may be in the middle of its last row.
    has_partial_last_row: bool = False
    # Whether it has attributes or rows that the release which wrote state format 1 ignored.
    has_revised_decoding: bool = False
    # The attributes by which stored values are read as NaN, for error messages.
    missing_markers: tuple[str, ...] = ()

    @property
    def row_bytes(self) -> float:
        schema = self.schema
        if self.cost.row_bytes is not None:
            return self.cost.row_bytes
        if schema.density is None:
            return schema.column_count * schema.dtype.itemsize
        return 8 + schema.column_count * schema.density * (schema.dtype.itemsize + 4)

    @property
    def max_batch_rows(self) -> int:
        return min(self.chunks.max_size, self.row_count)

    def load_times(self) -> TimeSteps | None:
        """The time of each row, if time is the only sample dimension."""
        axes = self.sample_axes
        return axes.load_times() if axes and axes.load_times else None

    def estimate_batch_bytes(self, columns: IndexArray | None) -> int:
        """The memory of one batch, with the copies that selecting ``columns`` makes."""
        copy_count = 1 if columns is None else 3
        # The sparse kernel sorts a batch's values by column, in float64.
        copy_count += 0 if self.schema.density is None else 4
        return int(copy_count * self.max_batch_rows * self.row_bytes)
