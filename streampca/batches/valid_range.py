"""The `Packing` of a stored array, with its valid range checked against a sample of its values."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.batches.packing import Packing, describe_attributes, parse_numbers
from streampca.errors import StreamPCAError

type Box = tuple[slice, ...]

_MIN_SAMPLE_SIZE, _MAX_BOX_SIZE = 2**10, 2**16
# Values outside the range are flags, such as land and cloud, if they are this few and repeated.
_MAX_FLAG_COUNT, _MIN_FLAG_REPEATS = 8, 4


def create_packing(
    attributes: Mapping[str, Any],
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    label: str,
    read_box: Callable[[Box], Array],
    *,
    column_count: int | None = None,
    chunk_shape: Sequence[int] | None = None,
    extra_marker: Any = None,
    is_netcdf: bool = False,
) -> Packing | None:
    """``read_box`` returns stored values. It is called only if there is a valid range."""
    packing = Packing.from_attributes(
        attributes, dtype, extra_marker, is_netcdf=is_netcdf, label=label, column_count=column_count
    )
    if dtype.kind not in "iuf" or (bounds := _parse_bounds(attributes)) is None:
        return packing
    base = replace(packing or Packing(), is_revised=True)
    sample = _read_sample(base, shape, chunk_shape or shape, read_box, dtype)
    for candidate in _list_interpretations(base, bounds, dtype, attributes):
        invalid = candidate.find_missing(sample)
        invalid_count = 0 if invalid is None else int(invalid.sum())
        if 2 * invalid_count <= len(sample):
            return candidate
        flag_limit = min(_MAX_FLAG_COUNT, invalid_count // _MIN_FLAG_REPEATS)
        if len(np.unique(sample[invalid])) <= flag_limit:
            logging.getLogger("streampca").warning(
                "Most sampled values of %s are outside its valid range, %g to %g, and are read as "
                "missing.",
                label,
                *bounds,
            )
            return candidate
    values = base.unpack(sample)
    raise StreamPCAError(
        f"{label} has a valid range of {bounds[0]:g} to {bounds[1]:g}, which would discard most of "
        f"its values: a sample of them runs from {values.min():g} to {values.max():g}. Correct or "
        "remove valid_range, valid_min and valid_max. To ignore them, open the data with xarray "
        "and pass the DataArray."
    )


def describe_valid_range(attributes: Mapping[str, Any], suffix: str = "") -> tuple[str, ...]:
    has_range = len(parse_numbers(attributes.get("valid_range"))) == 2
    keys = ["valid_range"] if has_range else ["valid_min", "valid_max"]
    return tuple(text + suffix for text in describe_attributes(attributes, keys))


def _add_range_description(packing: Packing, attributes: Mapping[str, Any], suffix: str) -> Packing:
    descriptions = describe_valid_range(attributes, suffix) + packing.descriptions
    return replace(packing, descriptions=descriptions)


def _parse_bounds(attributes: Mapping[str, Any]) -> tuple[float, float] | None:
    if len(bounds := parse_numbers(attributes.get("valid_range"))) != 2:
        keys = "valid_min", "valid_max"
        bounds = [(parse_numbers(attributes.get(key)) or [math.nan])[0] for key in keys]
    low, high = bounds
    if low != low and high != high:
        return None
    return (low if low == low else -math.inf), (high if high == high else math.inf)


def _list_interpretations(
    packing: Packing,
    bounds: tuple[float, float],
    dtype: np.dtype[Any],
    attributes: Mapping[str, Any],
) -> list[Packing]:
    """The range in stored units, as the conventions require, and in unpacked units: best first."""
    (low, high), modulus = bounds, 2 ** (8 * dtype.itemsize)
    is_float_range = any(isinstance(bound, float) and math.isfinite(bound) for bound in bounds)
    stored = replace(packing, valid_bounds=bounds)
    if packing.unsigned and not is_float_range:
        low, high = (bound % modulus if -modulus < bound < 0 else bound for bound in bounds)
        stored = replace(packing, valid_bounds=(low, high)) if low <= high else stored
    elif dtype.str[1:] == "i1" and not is_float_range and 0 <= low < 128 <= high < 256:
        # NetCDF-3 has only signed bytes, and such a range declares them unsigned.
        stored = replace(stored, unsigned=True, declared=True)
    if not (packing.is_scaled and packing.scale):
        return [_add_range_description(stored, attributes, "")]
    stored = _add_range_description(stored, attributes, " in stored units")
    low, high = sorted((bound - packing.offset) / packing.scale for bound in bounds)
    # Packing rounds a value at a bound to the nearest integer.
    margin = 0 if dtype.kind == "f" else 0.5
    unpacked = replace(packing, valid_bounds=(low - margin, high + margin))
    unpacked = _add_range_description(unpacked, attributes, " in unpacked units")
    # A range with the type of the unpacked values is in their units, unless it is far too wide.
    is_representable = all(abs(bound) <= modulus or math.isinf(bound) for bound in (low, high))
    is_unpacked = is_float_range and dtype.kind != "f" and is_representable
    return [unpacked, stored] if is_unpacked else [stored, unpacked]


def _read_sample(
    packing: Packing,
    shape: tuple[int, ...],
    chunk_shape: Sequence[int],
    read_box: Callable[[Box], Array],
    dtype: np.dtype[Any],
) -> Array:
    """Some stored values that are neither NaN nor a marker. One read usually gives enough."""
    sample = np.empty(0, dtype.newbyteorder("="))
    for box in _iterate_sample_boxes(shape, chunk_shape) if all(shape) else ():
        values = np.ravel(read_box(box)).astype(sample.dtype)
        missing = packing.find_missing(values)
        values = values if missing is None else values[~missing]
        # A constant region, such as one that was never written, says little about the others.
        sample = np.concatenate([sample, values[values == values]])
        if len(sample) >= _MIN_SAMPLE_SIZE and sample.min() < sample.max():
            break
    return sample


def _iterate_sample_boxes(shape: tuple[int, ...], chunk_shape: Sequence[int]) -> Iterator[Box]:
    """Distinct boxes along the diagonal of the array, each within one chunk."""
    sizes = [min(pair) for pair in zip(shape, chunk_shape, strict=True)]
    while math.prod(sizes) > _MAX_BOX_SIZE:
        # Shortening the outer axes first keeps the box contiguous in storage.
        axis = next(axis for axis, size in enumerate(sizes) if size > 1)
        sizes[axis] //= 2
    origins = (
        tuple(
            length * eighths // 8 // size * size for length, size in zip(shape, sizes, strict=True)
        )
        for eighths in (4, 0, 2, 6, 1, 3, 5, 7)
    )
    for origin in dict.fromkeys(origins):
        yield tuple(
            slice(start, min(length, start + size))
            for start, size, length in zip(origin, sizes, shape, strict=True)
        )
