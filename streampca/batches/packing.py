"""The one decoder of packed and missing values.

It follows sections 2.5.1 and 8.1 of the CF conventions and the attribute conventions of the NetCDF
user guide: values are tested as they are stored, and then scaled.
"""

import base64
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streampca.array_types import Array, BoolArray, IndexArray
from streampca.errors import StreamPCAError

# What NetCDF stores in unwritten elements, unless _FillValue is set. Every byte is valid.
NETCDF_DEFAULT_FILLS: dict[str, float] = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
# The peak memory of `Packing.unpack`: this float64 batch, the previous one, and two masks.
UNPACKING_BYTES_PER_VALUE = 18
_MARKER_KEYS = ("_FillValue", "missing_value", "nodata")


@dataclass(frozen=True)
class ColumnPacking:
    """Parameters with one entry for each column. A marker that is NaN matches nothing."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    markers: tuple[float, ...]

    def unpack(self, rows: Array, columns: IndexArray | None) -> Array:
        scales, offsets, markers = np.array([self.scales, self.offsets, self.markers])[
            :, slice(None) if columns is None else columns
        ]
        values: Array = rows * scales
        values += offsets
        is_missing = rows == (markers.astype(rows.dtype) if rows.dtype.kind == "f" else markers)
        np.copyto(values, np.nan, where=is_missing)
        return values


@dataclass(frozen=True)
class Packing:
    """``declared`` is false if the only marker is NetCDF's default, and nothing is scaled.

    Zarr version tokens hash the ``repr``, so renaming a field invalidates the saved ones.
    """

    markers: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    unsigned: bool = False
    declared: bool = True
    # The least and the greatest valid value, before scaling.
    valid_bounds: tuple[float, float] | None = None
    # It is applied to rows, after `unpack`.
    by_column: ColumnPacking | None = None
    # Whether the release that wrote state format 1 decoded such values differently.
    is_revised: bool = field(default=False, repr=False)
    # What marks a value as missing, for error messages.
    descriptions: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @staticmethod
    def from_attributes(
        attributes: Mapping[str, Any],
        dtype: np.dtype[Any],
        extra_marker: Any = None,
        *,
        is_netcdf: bool = False,
        label: str = "the array",
        column_count: int | None = None,
    ) -> Packing | None:
        """None if the stored values need no decoding. A valid range is left to the caller.

        ``column_count`` is given if the caller applies ``by_column``.
        """
        entries = [extra_marker, *map(attributes.get, _MARKER_KEYS)]
        numbers = [number for entry in entries for number in parse_numbers(entry)]
        scales = _parse_factors(attributes, "scale_factor", 1, label)
        offsets = _parse_factors(attributes, "add_offset", 0, label)
        band_markers = parse_numbers(attributes.get("nodatavals")) or [math.nan]
        vectors = {"scale_factor": scales, "add_offset": offsets, "nodatavals": band_markers}
        scale, offset, by_column = scales[0], offsets[0], None
        if any(len(np.unique(vector)) > 1 for vector in vectors.values()):
            by_column = _create_column_packing(vectors, column_count, label)
            scale, offset = 1, 0
        else:
            numbers.append(band_markers[0])
        markers = tuple(dict.fromkeys(number for number in numbers if number == number))
        unsigned = str(attributes.get("_Unsigned")).lower() == "true" and dtype.kind == "i"
        declared = bool(markers or unsigned or scale != 1 or offset != 0 or by_column)
        is_revised = bool(by_column) or "nodata" in attributes or "nodatavals" in attributes
        descriptions = describe_markers(attributes) + describe_attributes(
            {"fill_value": extra_marker}, ["fill_value"]
        )
        default = NETCDF_DEFAULT_FILLS.get(dtype.str[1:])
        # Read as unsigned, the default of a signed type is in the middle of the range.
        if is_netcdf and default and "_FillValue" not in attributes:
            markers += () if unsigned else (default,)
            descriptions += () if unsigned else describe_default_fill(attributes, dtype)
            is_revised |= dtype.kind in "iu" and (dtype.itemsize != 4 or unsigned)
        if not (declared or markers):
            return None
        return Packing(
            markers,
            float(scale),
            float(offset),
            unsigned,
            declared,
            None,
            by_column,
            is_revised,
            descriptions,
        )

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.offset != 0

    def view_numbers(self, stored: Array) -> Array:
        """The stored values, as unsigned integers if they are."""
        return stored.view(stored.dtype.str.replace("i", "u")) if self.unsigned else stored

    def find_missing(self, stored: Array) -> BoolArray | None:
        """None if no value is a marker or outside the valid range."""
        numbers, missing = self.view_numbers(stored), None
        with np.errstate(over="ignore"):
            if self.valid_bounds:
                invalid = numbers < self.valid_bounds[0]
                invalid |= numbers > self.valid_bounds[1]
                missing = invalid if invalid.any() else None
            for marker in self.markers:
                matches = stored == marker
                if self.unsigned:
                    matches |= numbers == marker
                if matches.any():
                    missing = matches if missing is None else missing | matches
        return missing

    def unpack(self, stored: Array) -> Array:
        """Replace missing values with NaN, and scale in float64. Other values keep their dtype."""
        numbers, missing = self.view_numbers(stored), self.find_missing(stored)
        if not self.is_scaled:
            return numbers if missing is None else np.where(missing, np.nan, numbers)
        values: Array = np.asarray(np.multiply(numbers, self.scale, dtype=np.float64))
        values += self.offset
        if missing is not None:
            np.copyto(values, np.nan, where=missing)
        return values


def describe_markers(attributes: Mapping[str, Any]) -> tuple[str, ...]:
    return describe_attributes(attributes, (*_MARKER_KEYS, "nodatavals"))


def describe_default_fill(attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> tuple[str, ...]:
    default = None if "_FillValue" in attributes else NETCDF_DEFAULT_FILLS.get(dtype.str[1:])
    return (f"NetCDF's default fill value {default}",) if default else ()


def describe_attributes(attributes: Mapping[str, Any], keys: Iterable[str]) -> tuple[str, ...]:
    """``key=value`` for each of ``keys`` that holds a number other than NaN."""
    descriptions = []
    for key in keys:
        numbers = dict.fromkeys(parse_numbers(attributes.get(key)))
        texts = [str(n) if isinstance(n, int) else f"{n:.7g}" for n in numbers if n == n]
        if texts:
            descriptions.append(f"{key}={texts[0] if len(texts) == 1 else f'[{", ".join(texts)}]'}")
    return tuple(descriptions)


def parse_numbers(attribute: Any) -> list[float]:
    """The numbers in an attribute, with NaN for any other item. Integers stay exact."""
    if isinstance(attribute, bytes):
        attribute = attribute.decode(errors="replace")
    if isinstance(attribute, str):
        attribute = attribute.replace(",", " ").split()
    return [] if attribute is None else [*map(_parse_number, np.ravel(attribute).tolist())]


def _parse_number(item: Any) -> float:
    if isinstance(item, int):
        return item
    with suppress(TypeError, ValueError):
        # In Zarr v3, xarray writes a float marker as the base64 of a little-endian double.
        if isinstance(item, str) and item.endswith("="):
            return float(np.frombuffer(base64.b64decode(item), "<f8")[0])
        return float(item)
    return math.nan


def _parse_factors(
    attributes: Mapping[str, Any], key: str, default: float, label: str
) -> list[float]:
    factors = parse_numbers(attributes.get(key)) or [default]
    if not all(map(math.isfinite, factors)):
        raise StreamPCAError(
            f"{label} has {key}={attributes[key]!r}, which is not a finite number. Correct or "
            "remove that attribute."
        )
    return factors


def _create_column_packing(
    vectors: Mapping[str, list[float]], column_count: int | None, label: str
) -> ColumnPacking:
    expanded = []
    for key, vector in vectors.items():
        if len(np.unique(vector)) > 1 and len(vector) != column_count:
            raise StreamPCAError(
                f"{label} has {len(vector):,} different entries in {key}. They can be applied "
                "only to a stored array whose one feature dimension has that length. Pass its "
                "path with such sample_dims, or decode the values and remove the attribute."
            )
        expanded.append(
            tuple(vector if len(vector) == column_count else vector[:1] * (column_count or 1))
        )
    return ColumnPacking(*expanded)
