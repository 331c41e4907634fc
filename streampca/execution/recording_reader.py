"""A reader that also records checksums of stored rows, and fingerprints of rows in memory."""

from collections.abc import Iterator
from typing import Any, cast

from streampca.batches.devices import is_on_device
from streampca.errors import InvalidValueError
from streampca.execution.planning.job import InputSlice
from streampca.execution.provenance.read_log import ReadRecord
from streampca.execution.reader import PartitionReader, RowBatch
from streampca.schema.row_hashes import MemoryFingerprint, compute_checksum
from streampca.stats.preprocessing import PreprocessingPipeline


class RecordingReader(PartitionReader):
    """It records values before preprocessing, whose rounding may differ between machines."""

    def read_slice(self, input_slice: InputSlice) -> Iterator[RowBatch]:
        needs_fingerprint = not (
            input_slice.source.info.location or input_slice.input_index in self.log.records
        )
        if needs_fingerprint or input_slice.checksum_start < input_slice.rows.stop:
            return self._record_slice(input_slice, needs_fingerprint)
        return super().read_slice(input_slice)

    def _record_slice(self, input_slice: InputSlice, needs_fingerprint: bool) -> Iterator[RowBatch]:
        raw_values: list[Any] = []
        if preprocessing := input_slice.preprocessing:
            capturing = _CapturingPipeline(preprocessing, raw_values)
            input_slice = input_slice._replace(preprocessing=cast(PreprocessingPipeline, capturing))
        for batch in super().read_slice(input_slice):
            values = raw_values.pop() if raw_values else batch.values
            if values is not None and values.shape[0] and not is_on_device(values):
                if needs_fingerprint:
                    record = ReadRecord(memory_fingerprint=MemoryFingerprint.from_batch(values))
                    self.log.add_records({input_slice.input_index: record})
                    needs_fingerprint = False
                elif input_slice.checksum_start < input_slice.rows.stop:
                    self._record_checksums(input_slice, batch, values)
            del values
            yield batch
            del batch

    def _record_checksums(self, input_slice: InputSlice, batch: RowBatch, values: Any) -> None:
        indices, weights = batch.position.get_row_indices(values.shape[0]), batch.weights
        first, split = indices.searchsorted([input_slice.checksum_start, input_slice.tail_start])
        body, tail = (
            compute_checksum(
                values[part], None if weights is None else weights[part], indices[part]
            )
            if part.start < part.stop
            else 0
            for part in (slice(first, split), slice(split, len(indices)))
        )
        record = ReadRecord(body_checksum=body, tail_checksum=tail)
        self.log.add_records({input_slice.input_index: record})


class _CapturingPipeline:
    """Stands in for ``pipeline``, and appends each of its inputs to ``inputs``."""

    def __init__(self, pipeline: PreprocessingPipeline, inputs: list[Any]) -> None:
        self._pipeline, self._inputs = pipeline, inputs

    def __call__(self, values: Any) -> Any:
        self._inputs.append(values)
        return self._pipeline(values)

    def map_to_input_column(self, error: InvalidValueError) -> InvalidValueError:
        return self._pipeline.map_to_input_column(error)
