"""The dimensions and coordinates that a source's rows were flattened from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from streampca.array_types import Array
from streampca.schema.times import TimeSteps


class CoordinateArray(NamedTuple):
    """One coordinate, as a tuple that xarray's ``coords`` argument accepts."""

    dims: tuple[str, ...]
    values: Array
    attrs: dict[str, Any]


class SampleAxes(NamedTuple):
    """The sample dimensions of an array. ``coords`` loads their coordinates."""

    sizes: dict[str, int]
    coords: Callable[[], dict[str, CoordinateArray]]
    load_times: Callable[[], TimeSteps | None] | None = None
    # The one time dimension among the features, if the samples are along a spatial axis.
    feature_time_dim: str | None = None
