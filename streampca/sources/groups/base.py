"""`Group`: the interface to a hierarchy of named arrays, in HDF5, NetCDF or Zarr."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array
from streampca.sources.arrays.axes import Axes
from streampca.sources.arrays.stored import StoredArraySource


class Node(NamedTuple):
    """The metadata of an array or, if ``shape`` is None, of a group."""

    attrs: Mapping[str, Any]
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] = np.dtype(object)
    dims: tuple[str, ...] | None = None


class Group(ABC):
    """Arrays and subgroups, addressed by relative paths. The group's own path is empty."""

    label: str

    @abstractmethod
    def get_node(self, path: str) -> Node | None: ...

    @abstractmethod
    def list_arrays(self) -> list[str]:
        """The paths of the arrays, at any depth."""

    @abstractmethod
    def load_array(self, path: str) -> Array:
        """The stored values of a small array, which may be text."""

    @abstractmethod
    def open_source(
        self, path: str, axes: Axes, *, is_component: bool = False
    ) -> StoredArraySource:
        """``is_component``: the array is the indptr, indices or data of a sparse matrix."""


def complete_dims(names: Sequence[str | None]) -> tuple[str, ...] | None:
    """Dimension names with defaults for the empty ones, or None if all are empty."""
    return tuple(name or f"dim_{axis}" for axis, name in enumerate(names)) if any(names) else None


def normalize_attribute(value: Any) -> Any:
    """h5py and SciPy return text as bytes, and h5py returns scalars as arrays."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def decode_strings(values: Array) -> list[str]:
    return [
        item.decode(errors="replace") if isinstance(item, bytes) else str(item)
        for item in values.ravel().tolist()
    ]
