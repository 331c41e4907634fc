"""Sets of row numbers stored as runs, so that a slice or a stride needs constant memory."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from streampca.array_types import BoolArray, IndexArray
from streampca.formatting import format_list

_ALL, _NONE = np.ones(1, bool), np.zeros(1, bool)
_get_start, _get_stop = attrgetter("start"), attrgetter("stop")


class RowRun(NamedTuple):
    """Rows ``start:stop`` where ``pattern``, repeated from ``start``, is true.

    This represents a slice (a pattern of length one), a stride and a mask.
    """

    start: int
    stop: int
    pattern: BoolArray = _ALL

    def get_mask(self, first: int, count: int) -> BoolArray:
        """The repeated pattern for ``count`` rows from row ``first``."""
        phase = (first - self.start) % len(self.pattern)
        if phase + count <= len(self.pattern):
            return self.pattern[phase : phase + count]
        rotated = np.roll(self.pattern, -phase)
        return np.tile(rotated, -(-count // len(rotated)))[:count]

    def clip(self, start: int, stop: int) -> RowRun:
        start, stop = max(start, self.start), min(stop, self.stop)
        if len(self.pattern) == 1 or start >= stop:
            return RowRun(start, stop, self.pattern)
        return RowRun(start, stop, self.get_mask(start, min(stop - start, len(self.pattern))))

    def count_rows(self) -> int:
        if self.pattern is _ALL:
            return self.stop - self.start
        repeats, remainder = divmod(self.stop - self.start, len(self.pattern))
        return int(
            repeats * np.count_nonzero(self.pattern) + np.count_nonzero(self.pattern[:remainder])
        )


class RowSet:
    """An immutable set of rows, held as ordered runs that do not overlap."""

    def __init__(self, runs: Iterable[RowRun] = ()) -> None:
        normalized: list[RowRun] = []
        for run in runs:
            if run.start >= run.stop or not (run.pattern is _ALL or run.pattern.any()):
                continue
            if run.pattern is not _ALL and not run.pattern.all():
                normalized.append(run)
            elif (
                normalized and normalized[-1].stop == run.start and len(normalized[-1].pattern) == 1
            ):
                normalized[-1] = RowRun(normalized[-1].start, run.stop)
            else:
                normalized.append(RowRun(run.start, run.stop))
        self.runs = tuple(normalized)

    @staticmethod
    def from_bounds(start: int, stop: int) -> RowSet:
        return RowSet([RowRun(start, stop)])

    @staticmethod
    def from_range(rows: range) -> RowSet:
        if rows.step > 100 * len(rows):
            return RowSet(RowRun(row, row + 1) for row in rows)
        pattern = np.zeros(rows.step, bool)
        pattern[0] = True
        return RowSet([RowRun(rows.start, rows[-1] + 1, pattern)])

    @staticmethod
    def from_mask(mask: BoolArray, start: int = 0) -> RowSet:
        return RowSet([RowRun(start, start + len(mask), mask.copy())])

    def __setstate__(self, state: dict[str, tuple[RowRun, ...]]) -> None:
        # Restores the shared pattern of plain ranges, which the fast paths test for.
        self.runs = RowSet(state["runs"]).runs

    def __bool__(self) -> bool:
        return bool(self.runs)

    @property
    def count(self) -> int:
        return sum([run.count_rows() for run in self.runs])

    @property
    def start(self) -> int:
        """An inclusive lower bound on the rows."""
        return self.runs[0].start if self.runs else 0

    @property
    def stop(self) -> int:
        """An exclusive upper bound on the rows."""
        return self.runs[-1].stop if self.runs else 0

    def _find_overlapping_runs(self, start: int, stop: int) -> tuple[RowRun, ...]:
        first = bisect_right(self.runs, start, key=_get_stop)
        return self.runs[first : bisect_right(self.runs, stop - 1, key=_get_start)]

    def clip(self, start: int, stop: int) -> RowSet:
        if start <= self.start and self.stop <= stop:
            return self
        return RowSet(run.clip(start, stop) for run in self._find_overlapping_runs(start, stop))

    def shift(self, offset: int) -> RowSet:
        return RowSet(
            RowRun(run.start + offset, run.stop + offset, run.pattern) for run in self.runs
        )

    def to_mask(self, start: int, stop: int) -> BoolArray | None:
        """Which of the rows ``start:stop`` are in the set, or None if all are."""
        # The usual case, which is checked for every batch.
        for first in self.runs[:1]:
            if first.pattern is _ALL and first.start <= start < stop <= first.stop:
                return None
        runs = self.clip(start, stop).runs
        if len(runs) == 1 and runs[0][:2] == (start, stop) and len(runs[0].pattern) == 1:
            return None
        mask = np.zeros(stop - start, bool)
        for run in runs:
            mask[run.start - start : run.stop - start] = run.get_mask(
                run.start, run.stop - run.start
            )
        return mask

    def to_indices(self) -> IndexArray:
        """Every row index. Memory use is proportional to ``stop - start``."""
        mask = self.to_mask(self.start, self.stop)
        rows = np.arange(self.stop - self.start) if mask is None else np.flatnonzero(mask)
        return rows + self.start

    def _combine(
        self, other: RowSet, operation: Callable[[BoolArray, BoolArray], BoolArray]
    ) -> RowSet:
        boundaries = sorted({boundary for run in self.runs + other.runs for boundary in run[:2]})
        runs = []
        for start, stop in pairwise(boundaries):
            left, right = (
                (rows._find_overlapping_runs(start, stop) or [RowRun(start, stop, _NONE)])[0]
                for rows in (self, other)
            )
            period = min(math.lcm(len(left.pattern), len(right.pattern)), stop - start)
            pattern = operation(left.get_mask(start, period), right.get_mask(start, period))
            runs.append(RowRun(start, stop, pattern))
        return RowSet(runs)

    def __or__(self, other: RowSet) -> RowSet:
        if not (self and other) or self is other:
            return self or other
        return self._combine(other, np.logical_or)

    def __and__(self, other: RowSet) -> RowSet:
        return self._combine(other, np.logical_and) if self and other else RowSet()

    def __sub__(self, other: RowSet) -> RowSet:
        if self is other:
            return RowSet()
        return self._combine(other, np.greater) if self and other else self

    def equals(self, other: RowSet) -> bool:
        return not (self - other or other - self)

    def __str__(self) -> str:
        if not self:
            return "no rows"
        ranges = format_list([f"{run.start}:{run.stop}" for run in self.runs], 3)
        is_unmasked = all(len(run.pattern) == 1 for run in self.runs)
        return f"rows {ranges}" if is_unmasked else f"{self.count:,} of the rows {ranges}"
