"""Reading a partition inside a task: the selected rows, their weights, and their provenance."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, BoolArray, FloatArray, IndexArray
from streampca.batches.devices import copy_to_device
from streampca.batches.rebatcher import Rebatcher
from streampca.batches.validation import to_weights
from streampca.errors import InvalidValueError, StreamPCAError
from streampca.execution.planning.job import InputSlice
from streampca.execution.planning.partitions import Partition
from streampca.execution.progress import ProgressTracker
from streampca.execution.provenance.fingerprint import FingerprintRecorder
from streampca.execution.provenance.read_log import ReadLog, ReadRecord
from streampca.options import AbsentPolicy
from streampca.schema.row_set import RowSet
from streampca.sources.capabilities import (
    has_accepted_fill,
    read_kept_batches,
    read_stored_batches,
    with_write_state,
)


class RowBatch(NamedTuple):
    """Selected rows of one input. ``values`` is valid until the next batch is requested."""

    # Preprocessed rows, without skipped ones. None if they were never stored.
    values: Any
    weights: FloatArray | None
    # The number of selected rows, including skipped ones, and how many of the job's precede them.
    row_count: int
    first_row: int
    position: BatchPosition


class BatchPosition(NamedTuple):
    """Where a batch's values are in their source: the rows from ``start`` that ``mask`` selects."""

    input_slice: InputSlice
    start: int
    mask: BoolArray | None

    @property
    def label(self) -> str:
        """The name of the source, for the start of a sentence."""
        info = self.input_slice.source.info
        return info.label if info.location else info.label[0].upper() + info.label[1:]

    @property
    def first_row(self) -> int:
        return self.start + (0 if self.mask is None else int(self.mask.argmax()))

    def get_row_indices(self, row_count: int) -> IndexArray:
        return self.start + (
            np.arange(row_count) if self.mask is None else np.flatnonzero(self.mask)
        )

    def describe_invalid_value(self, error: InvalidValueError) -> StreamPCAError:
        """The message for a value of the batch as it was read, before any preprocessing."""
        columns, names = self.input_slice.columns, self.input_slice.source.info.schema.names
        column = error.column if columns is None else int(columns[error.column])
        if error.label:
            return error.to_error(error.label, error.row, column, names)
        row = int(self.get_row_indices(error.row + 1)[error.row])
        return error.to_error(self.label, row, column, names)


class PartitionReader:
    """What a `PassTask` reads from. Iterate over it once.

    It also reports progress, checks for cancellation, and records provenance for `run_pass`.
    """

    def __init__(
        self,
        partition: Partition,
        absent: AbsentPolicy,
        tracker: ProgressTracker,
        block_rows: int | None = None,
        records_provenance: bool = False,
    ) -> None:
        self.partition, self.block_rows = partition, block_rows
        self.check_cancelled = tracker.check_cancelled
        self.log = ReadLog()
        # The rows passed to the task, and those skipped under absent="skip".
        self.read_count = self.skipped_count = 0
        self._absent, self._tracker, self._records_provenance = absent, tracker, records_provenance
        self._next_row = partition.first_row
        self._position: BatchPosition | None = None

    def __iter__(self) -> Iterator[RowBatch]:
        for input_slice in self.partition.slices:
            yield from self.read_slice(input_slice)

    def read_slice(self, input_slice: InputSlice) -> Iterator[RowBatch]:
        """The batches of one of ``partition.slices``, which must be read in order."""
        stop = input_slice.rows.stop
        if not input_slice.source.info.has_row_counts:
            weight_slices = tuple(map(_select_all_rows, input_slice.weights))
            input_slice = _select_all_rows(input_slice)._replace(weights=weight_slices)
        _, source, columns, rows, *_ = input_slice
        is_appended = input_slice.fill_data_columns is not None
        if is_appended:
            source = with_write_state(source, "appended")
        is_recorded = source.info.location and (self._records_provenance or is_appended)
        fingerprints = FingerprintRecorder(source, columns)
        all_weights = Rebatcher(self._read_weights(input_slice), np.concatenate)

        for start, end, values in read_stored_batches(source, rows, columns, self._absent):
            mask, weights = rows.to_mask(start, end), None
            row_count = end - start if mask is None else int(mask.sum())
            if input_slice.weights:
                raw_weights = all_weights.take_rows(row_count) if row_count else ()
                weights = to_weights(raw_weights, row_count, rows.clip(start, end).to_indices)
            if values is None:
                self.skipped_count += row_count
            elif is_recorded:
                fingerprints.add_batch(start, values)
            position = BatchPosition(input_slice, start, mask)
            if values is not None:
                values = _select_and_preprocess(values, position)
                self.read_count += values.shape[0]
            self._position = position
            yield RowBatch(values, weights, row_count, self._next_row, position)
            # Released before the next batch is decoded, which the memory estimate relies on.
            del values
            self._position, self._next_row = None, self._next_row + row_count
            self._tracker.advance(row_count)
        if is_recorded:
            fill_data_columns = frozenset([0] if has_accepted_fill(source) else [])
            record = ReadRecord(stop, fingerprints.finish(), fill_data_columns)
            self.log.add_records({input_slice.input_index: record})

    def describe_invalid_value(self, error: InvalidValueError) -> Exception:
        """Locate an error that a task raised for the current batch, if there is one."""
        if self._position is None:
            return error
        if preprocessing := self._position.input_slice.preprocessing:
            error = preprocessing.map_to_input_column(error)
        return self._position.describe_invalid_value(error)

    def _read_weights(self, input_slice: InputSlice) -> Iterator[Array]:
        # An absent chunk of weights is an error even if those of the data may be skipped.
        absent: AbsentPolicy = "fill" if self._absent == "fill" else "error"
        for batch in PartitionReader(
            Partition(input_slice.weights, 0, None), absent, ProgressTracker()
        ):
            yield np.array(batch.values, np.float64).ravel()


def read_kept_tables(input_slice: InputSlice) -> Iterator[Any]:
    """The columns that are copied to the output with the slice's scores, as Arrow tables."""
    from streampca.batches.arrow import to_plain_layout

    rows = input_slice.rows
    for start, stop, stored in read_kept_batches(
        input_slice.source, rows, input_slice.kept_columns
    ):
        table, mask = to_plain_layout(stored), rows.to_mask(start, stop)
        yield table if mask is None else table.filter(mask)


def _select_and_preprocess(values: Any, position: BatchPosition) -> Any:
    if position.mask is not None:
        values = values[copy_to_device(position.mask, values)]
    if (preprocessing := position.input_slice.preprocessing) is None:
        return values
    try:
        return preprocessing(values)
    except InvalidValueError as error:
        raise position.describe_invalid_value(error) from None


def _select_all_rows(input_slice: InputSlice) -> InputSlice:
    """A Dask block of unknown size is planned as one row, and then read whole."""
    return input_slice._replace(rows=RowSet.from_bounds(0, input_slice.source.info.row_count))
