"""Merging many finished states, and checking that no rows are missing between them."""

from collections.abc import Iterable
from itertools import pairwise

from streampca.errors import StreamPCAError
from streampca.formatting import format_list
from streampca.stats.merge_tree import MergeTree
from streampca.stats.moments import Moments


def merge_moments(states: Iterable[tuple[str, Moments]], allow_gaps: bool) -> Moments:
    """Merge ``(label, moments)`` pairs, consumed lazily so that few are in memory at once."""
    tree = MergeTree[Moments](lambda left, right, _: left + right)
    row_ranges: dict[str, list[tuple[int, int]]] = {}
    for label, moments in states:
        for entry in moments.manifest:
            if rows := entry.processed_rows:
                row_ranges.setdefault(entry.location, []).append((rows.start, rows.stop))
        try:
            tree.push(moments)
        except StreamPCAError as error:
            raise StreamPCAError(f"Cannot merge {label}. {error}") from None
    if (total := tree.get_total()) is None:
        raise StreamPCAError("There are no states to merge.")
    if not allow_gaps and (
        missing_ranges := total.manifest.describe_unread_rows() or _describe_gaps(row_ranges)
    ):
        raise StreamPCAError(
            f"The states have gaps. Missing: {format_list(missing_ranges, 4)}. Finish or add "
            "those, or pass allow_gaps=True."
        )
    return total


def _describe_gaps(row_ranges: dict[str, list[tuple[int, int]]]) -> list[str]:
    """Describe the rows between the states' ranges, as when one of several slices is missing."""
    missing_ranges = []
    for location, ranges in row_ranges.items():
        max_stop = 0
        for (_, stop), (start, _) in pairwise(sorted(ranges)):
            if (max_stop := max(max_stop, stop)) < start:
                missing_ranges.append(f"rows {max_stop}:{start} of {location}")
    return missing_ranges
