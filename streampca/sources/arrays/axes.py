"""The mapping from an N-d array to a table: sample axes index rows, and feature axes columns."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from streampca.array_types import Array
from streampca.errors import StreamPCAError
from streampca.schema.axes import resolve_sample_axes
from streampca.schema.grid import Grid
from streampca.sources.batching import get_table_shape

# A hyperrectangle: one slice, with explicit bounds, for each axis.
type Box = tuple[slice, ...]
type BoxReader = Callable[[Box], Array]
type SampleDims = tuple[str | int, ...] | None


@dataclass(frozen=True)
class Axes:
    """Rows are in C order over the axes ``samples``, as listed, and columns over the other axes."""

    shape: tuple[int, ...]
    samples: tuple[int, ...] = (0,)
    dims: tuple[str, ...] | None = None

    @staticmethod
    def from_shape(
        shape: tuple[int, ...],
        sample_dims: SampleDims,
        label: str,
        dims: tuple[str, ...] | None = None,
    ) -> Axes:
        """Resolve the ``sample_dims`` option for an array whose axes have the names ``dims``."""
        # Rejects a scalar. The sizes are not passed, since Dask's may be NaN.
        get_table_shape(shape[:1] and (0,), label)
        dims = dims if dims and len({*dims}) == len(shape) else None
        samples = resolve_sample_axes(sample_dims or (0,), len(shape), dims, label)
        return Axes(tuple(shape), samples, dims)

    @property
    def features(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.samples)

    @property
    def order(self) -> tuple[int, ...]:
        """The transposition that moves the sample axes to the front."""
        return self.samples + self.features

    @property
    def has_samples_first(self) -> bool:
        """Whether axis 0 is the only sample axis, which is the default."""
        return self.samples == (0,)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.samples)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.features)

    @property
    def row_count(self) -> int:
        return math.prod(self.sample_shape)

    @property
    def column_count(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def flat_column_count(self) -> int | None:
        """The column count if there is one feature axis, along which a vector can apply."""
        return self.column_count if len(self.features) == 1 else None

    @property
    def grid(self) -> Grid | None:
        return Grid(self.feature_shape) if len(self.features) > 1 else None

    def iterate_boxes(self, start: int, stop: int, feature_box: Box | None = None) -> Iterator[Box]:
        """The boxes that make up rows ``start:stop``, in order, limited to ``feature_box``."""
        feature_box = feature_box or get_full_box(self.feature_shape)
        order = self.order
        for sample_box in split_flat_range(self.sample_shape, start, stop):
            yield tuple((sample_box + feature_box)[order.index(axis)] for axis in range(len(order)))

    def read_rows(
        self, read_box: BoxReader, start: int, stop: int, feature_box: Box | None = None
    ) -> Array:
        """Rows ``start:stop`` as a 2-D array, which is a view of the box if possible."""
        stride, read_start, read_stop = math.prod(self.sample_shape[1:]), start, stop
        # Reading a few extra rows as one box costs less than concatenating several boxes.
        if 4 * stride <= stop - start:
            read_start, read_stop = start - start % stride, stop + -stop % stride
        boxes = self.iterate_boxes(read_start, read_stop, feature_box)
        parts = (read_box(box).transpose(self.order) for box in boxes)
        tables = [part.reshape(math.prod(part.shape[: len(self.samples)]), -1) for part in parts]
        values = tables[0] if len(tables) == 1 else np.concatenate(tables)
        return values[start - read_start : stop - read_start]


def get_full_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, size) for size in shape)


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple(extent.stop - extent.start for extent in box)


def split_flat_range(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that make up the C-order indices ``start:stop`` of ``shape``, in order."""
    stride = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, stride)
        if not offset and (length := (stop - start) // stride):
            yield slice(index, index + length), *get_full_box(shape[1:])
            start += length * stride
        else:
            end = min(stride, offset + stop - start)
            for box in split_flat_range(shape[1:], offset, end):
                yield slice(index, index + 1), *box
            start += end - offset


def check_samples_are_rows(sample_dims: SampleDims, label: str) -> None:
    """Reject any other ``sample_dims`` for data that can be read only by rows."""
    if sample_dims not in (None, (0,), (-2,)):
        raise StreamPCAError(
            f"sample_dims={sample_dims!r}, but the samples of {label} can only be its rows. "
            "Pass sample_dims=0."
        )
