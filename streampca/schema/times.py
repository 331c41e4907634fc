"""The time steps of some rows, and the check that none is counted twice."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.errors import StreamPCAError
from streampca.schema.row_set import RowSet

# The time of a row whose coordinate is missing. It is NumPy's NaT.
UNKNOWN_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True, eq=False, slots=True)
class TimeSteps:
    """One int64 for each row: microseconds since 1970-01-01 in the calendar of the state.

    If ``raw_units`` is set, those units cannot be parsed. Each key is then the bit pattern of the
    stored value as a float64, and is comparable only with keys that have the same ``raw_units``.
    """

    keys: Array
    raw_units: str | None = None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TimeSteps)
            and self.raw_units == other.raw_units
            and np.array_equal(self.keys, other.keys)
        )

    def __hash__(self) -> int:
        return hash(self.keys.tobytes())

    def take(self, rows: RowSet) -> TimeSteps:
        rows = rows.clip(0, len(self.keys))
        is_whole = rows.count == len(self.keys)
        return self if is_whole else TimeSteps(self.keys[rows.to_indices()], self.raw_units)

    def encode_runs(self) -> list[list[int]]:
        """The distinct consecutive differences and their repeat counts. The first is from 0."""
        steps = np.diff(self.keys, prepend=0)
        starts = np.flatnonzero(np.diff(steps, prepend=~steps[:1]))
        return [steps[starts].tolist(), np.diff(starts, append=len(steps)).tolist()]

    @staticmethod
    def from_runs(runs: Sequence[Sequence[int]], raw_units: str | None = None) -> TimeSteps:
        steps, counts = (np.array(each, np.int64) for each in runs)
        return TimeSteps(np.repeat(steps, counts).cumsum(), raw_units)


def concatenate_times(parts: Iterable[TimeSteps]) -> tuple[TimeSteps, ...]:
    """One `TimeSteps` for each distinct ``raw_units``."""
    arrays_by_units: dict[str | None, list[Array]] = {}
    for part in parts:
        arrays_by_units.setdefault(part.raw_units, []).append(part.keys)
    return tuple(
        TimeSteps(np.concatenate(arrays), units) for units, arrays in arrays_by_units.items()
    )


def check_distinct_times(parts: Sequence[tuple[str, TimeSteps]], calendar: str | None) -> None:
    """Raise if a time occurs twice among ``parts``, each of which has a label."""
    for times in concatenate_times(steps for _, steps in parts):
        ordered = np.sort(times.keys[times.keys != UNKNOWN_TIME], kind="stable")
        if len(repeated := np.unique(ordered[1:][ordered[1:] == ordered[:-1]])):
            raise _create_duplicate_error(parts, TimeSteps(repeated, times.raw_units), calendar)


def _create_duplicate_error(
    parts: Sequence[tuple[str, TimeSteps]], duplicates: TimeSteps, calendar: str | None
) -> StreamPCAError:
    repeated, units = duplicates.keys, duplicates.raw_units
    labels = [
        label for label, steps in parts if steps.raw_units == units and repeated[0] in steps.keys
    ]
    time = (
        f"{repeated.view(np.float64)[0]:.15g} ({units})"
        if units
        else _format_time(int(repeated[0]), calendar)
    )
    location = f"both {labels[0]} and {labels[1]}" if len(labels) > 1 else f"{labels[0]} twice"
    others = f", and {len(repeated) - 1:,} more are repeated" if len(repeated) > 1 else ""
    return StreamPCAError(
        f"The time step {time} is in {location}{others}. "
        "Repeated time steps would be counted twice, so remove the overlap. If they are separate "
        "samples, such as ensemble members, pass allow_duplicate_times=True."
    )


def create_epoch(calendar: str) -> Any:
    import cftime

    return cftime.datetime(1970, 1, 1, calendar=calendar)


def _format_time(microseconds: int, calendar: str | None) -> str:
    # cftime warns of a date before the year 1.
    with warnings.catch_warnings(action="ignore"):
        return str(create_epoch(calendar or "standard") + timedelta(microseconds=microseconds))
