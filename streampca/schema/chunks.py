"""The chunk boundaries along one axis of an array."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from streampca.schema.row_set import RowSet


class ChunkBoundaries:
    """An unbounded sequence of chunks of one size, or chunks of the listed sizes.

    ``max_size`` limits the rows in a batch, if the listed chunks are read in several batches.
    """

    def __init__(self, sizes: int | Iterable[int], max_size: int | None = None) -> None:
        self._offsets = None if isinstance(sizes, int) else [0, *accumulate(sizes)]
        listed_sizes = (stop - start for start, stop in pairwise(self._offsets or ()))
        largest = max(1, sizes if isinstance(sizes, int) else max(listed_sizes, default=0))
        self.max_size = largest if max_size is None else min(largest, max_size)

    def find_chunk(self, position: int) -> int:
        if self._offsets is None:
            return position // self.max_size
        return bisect_right(self._offsets, position) - 1

    def get_offset(self, index: int) -> int:
        if self._offsets is None:
            return index * self.max_size
        return self._offsets[min(index, len(self._offsets) - 1)]

    def get_size(self, index: int) -> int:
        return self.get_offset(index + 1) - self.get_offset(index)

    def count_chunks(self, length: int) -> int:
        return self.find_chunk(length - 1) + 1 if length else 0

    def find_nearest_offset(self, position: int) -> int:
        index = self.find_chunk(position)
        return min(
            self.get_offset(index),
            self.get_offset(index + 1),
            key=lambda offset: abs(offset - position),
        )

    def iterate_chunks(self, rows: RowSet) -> Iterator[tuple[int, int, int]]:
        """``(index, start, stop)`` of the ``rows`` in each chunk that holds any of them."""
        position = 0
        for run in rows.runs:
            while (position := max(position, run.start)) < run.stop:
                index = self.find_chunk(position)
                stop = self.get_offset(index + 1)
                if stop <= run.stop and len(run.pattern) == 1:
                    yield index, position, stop
                elif selected := rows.clip(position, stop):
                    yield index, selected.start, selected.stop
                position = stop
