"""Merging a sequence of values in a tree whose shape depends only on their positions."""

import sys
from collections.abc import Callable, Sequence

# merge(left, right, scratch). `scratch` is an operand whose memory may hold the result, or None.
type Merge[T] = Callable[[T, T, T | None], T]

# Sixteen consecutive sums lose little accuracy, and hold a quarter of the levels of a binary tree.
DEFAULT_FAN_IN = 16
# A single level, for values so large that a second one should not be held.
UNBOUNDED_FAN_IN = sys.maxsize


def merge_sequence[T](values: Sequence[T], merge: Merge[T]) -> T:
    """Merge ``values`` from left to right, without modifying any of them."""
    total = values[0]
    for index, value in enumerate(values[1:]):
        total = merge(total, value, total if index else None)
    return total


def count_tree_levels(value_count: int) -> int:
    """The number of partial results that a `MergeTree` of ``value_count`` values holds."""
    if value_count <= DEFAULT_FAN_IN:
        return 1
    return 1 + count_tree_levels(-(-value_count // DEFAULT_FAN_IN))


class MergeTree[T]:
    """Merges values as they arrive, so that rounding error grows with the log of their number.

    Each level holds the merge of up to ``fan_in`` results of the level below. ``close_group`` is
    applied to the merge of each group, which lets a caller build the tree as a task graph.
    """

    def __init__(
        self,
        merge: Merge[T],
        fan_in: int = DEFAULT_FAN_IN,
        close_group: Callable[[T], T] = lambda merged: merged,
    ) -> None:
        self._merge, self._fan_in, self._close_group = merge, fan_in, close_group
        self._levels: list[T | None] = []
        self._value_count = 0

    def push(self, value: T) -> None:
        """Add the next value, which may be overwritten unless it is the first.

        A result of `get_total` is never overwritten.
        """
        levels = [*self._levels, None]
        level, position = 0, self._value_count + 1
        while True:
            if (earlier := levels[level]) is not None:
                value = self._merge(earlier, value, value)
            if position % self._fan_in:
                break
            levels[level], value = None, self._close_group(value)
            level, position = level + 1, position // self._fan_in
        levels[level] = value
        if levels[-1] is None:
            levels.pop()
        # One statement, so that an interrupt leaves the value either fully added or not at all.
        self._levels, self._value_count = levels, self._value_count + 1

    def get_total(self) -> T | None:
        """The merge of all values so far, or None if there are none."""
        groups = [self._close_group(g) for g in reversed(self._levels) if g is not None]
        return self._close_group(merge_sequence(groups, self._merge)) if groups else None
