"""Recognizing a CF time coordinate, and converting it to `TimeSteps`."""

import re
import warnings
from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.batches.packing import NETCDF_DEFAULT_FILLS
from streampca.schema.samples import CoordinateArray
from streampca.schema.times import UNKNOWN_TIME, TimeSteps, create_epoch

_TIME_UNITS = re.compile(r"\s*([a-z_]+?)s?\s+since\s+(.+)", re.IGNORECASE)
# Units in which equal values are equal times: a date format, as in CDO's "day as %Y%m%d.%f", or an
# offset from a date. "hours since start" and the placeholder "since 0000-00-00" name no date.
_ABSOLUTE_UNITS = re.compile(
    r"\bas\s+%Y|^\s*yyyy|\b(since|after)\s.*?\b((?!0000)\d{4}|\d+[-/]0?[1-9])", re.IGNORECASE
)
# The two Gregorian calendars name the same days since 1582, and xarray writes one for the other.
_CALENDAR_ALIASES = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}
_MICROSECOND = timedelta(microseconds=1)
# The year of UDUNITS, by which CF defines the units that cftime lacks.
_YEAR_MICROSECONDS = 365.242198781 * 86_400e6
_OTHER_UNIT_MICROSECONDS = {
    "nanosecond": 1e-3,
    "week": 7 * 86_400e6,
    "month": _YEAR_MICROSECONDS / 12,
    "year": _YEAR_MICROSECONDS,
}


def get_calendar(attrs: Mapping[str, Any], values: Array | None = None) -> str | None:
    """None unless the coordinate holds dates: encoded, or as NumPy or cftime ``values``."""
    if values is not None and values.dtype.kind == "M":
        return "standard"
    if values is not None and values.dtype == object and values.size:
        calendar = getattr(values.flat[0], "calendar", None)
    elif _TIME_UNITS.match(units := str(attrs.get("units", ""))) or _ABSOLUTE_UNITS.search(units):
        calendar = str(attrs.get("calendar") or "standard").strip().lower()
    else:
        calendar = None
    return _CALENDAR_ALIASES.get(calendar, calendar) if calendar else None


def decode_times(coordinate: CoordinateArray) -> TimeSteps | None:
    """None if the units name no date, or if the steps are shorter than a microsecond."""
    raw_units = None
    values, attrs = np.ravel(coordinate.values), coordinate.attrs
    if not values.size:
        return None
    if values.dtype.kind == "M":
        times = values + np.timedelta64(500, "ns") if "ns" in values.dtype.name else values
        times = times.astype("M8[us]").astype(np.int64)
    elif values.dtype == object:
        epoch = values[0].replace(
            year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0
        )
        times = np.array([(value - epoch) // _MICROSECOND for value in values], np.int64)
    else:
        calendar = str(attrs.get("calendar") or "standard").strip().lower()
        if values.dtype.kind not in "iuf":
            return None
        if parsed_units := _parse_units(units := str(attrs["units"]), calendar):
            times = _convert_offsets(values, *parsed_units)
        elif _ABSOLUTE_UNITS.search(units):
            # The calendar is not part of the key, because all sources must agree on it.
            times, raw_units = _convert_raw_values(values), " ".join(units.split())
        else:
            return None
    is_known = times != UNKNOWN_TIME
    is_merged = (times[1:] == times[:-1]) & (values[1:] != values[:-1]) & is_known[1:]
    return None if is_merged.any() else TimeSteps(times, raw_units)


@lru_cache(maxsize=64)
def _parse_units(units: str, calendar: str) -> tuple[int, float] | None:
    """The reference time since 1970 and the length of the unit, in microseconds."""
    import cftime

    if not (match := _TIME_UNITS.match(units)):
        return None
    unit, reference = match[1].lower(), match[2]
    for known_units, unit_length in (
        (units, None),
        (f"days since {reference}", _OTHER_UNIT_MICROSECONDS.get(unit, 0)),
    ):
        try:
            # cftime warns of a year 0 in a calendar that has none, which real files have anyway.
            with warnings.catch_warnings(action="ignore"):
                has_year_zero = re.match(r"0+-", reference) and True
                start, end = cftime.num2date(
                    [0, 1], known_units, calendar, has_year_zero=has_year_zero
                )
                epoch = create_epoch(calendar).replace(has_year_zero=start.has_year_zero)
                origin = (start - epoch) // _MICROSECOND
                length = (end - start) / _MICROSECOND if unit_length is None else unit_length
        except ValueError, TypeError, OverflowError:
            continue
        return (origin, length) if length else None
    return None


def _convert_raw_values(values: Array) -> Array:
    is_known = np.isfinite(values) & (
        values != NETCDF_DEFAULT_FILLS.get(values.dtype.str[1:], np.nan)
    )
    # Adding 0 normalizes -0.0, whose bit pattern is UNKNOWN_TIME.
    return np.where(is_known, (values.astype(np.float64) + 0.0).view(np.int64), UNKNOWN_TIME)


def _convert_offsets(offsets: Array, origin: int, unit_length: float) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        exact = offsets.astype(np.float64) * unit_length
        # NetCDF's default fill values are beyond this bound, or else are markers already.
        is_known = np.abs(exact + origin) < 2.0**62
    exact = np.where(is_known, exact, 0)
    if offsets.dtype.kind != "f" and unit_length.is_integer():
        times = offsets.astype(np.int64) * int(unit_length)
    else:
        # One instant has different rounding errors in different units. Take the roundest time
        # that the stored value can stand for: a millisecond, a second or a minute.
        error = 4 * np.spacing(np.abs(exact))
        if offsets.dtype.kind == "f":
            spacing = np.spacing(np.abs(np.where(is_known, offsets, 0)))
            error = np.maximum(error, spacing.astype(np.float64) * unit_length / 2)
        times = np.rint(exact).astype(np.int64)
        for step in 10**3, 10**6, 60 * 10**6:
            rounded = np.rint(exact / step).astype(np.int64) * step
            times = np.where(np.abs(rounded - exact) <= error, rounded, times)
    return np.where(is_known, times + origin, UNKNOWN_TIME)
