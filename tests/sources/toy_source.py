"""A minimal `Source`, as a user would write one."""

from dataclasses import dataclass

import numpy as np

from streampca.schema.chunks import ChunkBoundaries
from streampca.sources.base import Batch, SourceInfo, SourceSchema


@dataclass(frozen=True, eq=False)
class SineSource:
    """Generates ``sin(i * (j + 1))`` for row ``i`` and column ``j``."""

    info: SourceInfo

    @classmethod
    def from_shape(cls, row_count, column_count):
        schema = SourceSchema(column_count, np.dtype(np.float64))
        chunks = ChunkBoundaries(32)
        return cls(SourceInfo("the sine table", row_count, schema, chunks, is_portable=True))

    def read_batches(self, rows, columns):
        if columns is None:
            columns = np.arange(self.info.schema.column_count)
        for _, start, stop in self.info.chunks.iterate_chunks(rows):
            yield Batch(start, stop, np.sin(np.outer(np.arange(start, stop), columns + 1)))
