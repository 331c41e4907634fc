"""Regrouping batches of rows into batches of other sizes."""

from collections.abc import Callable, Iterator
from typing import Any


class Rebatcher:
    """Serves any number of rows at a time from arrays or Arrow tables of unrelated sizes."""

    def __init__(self, batches: Iterator[Any], concatenate: Callable[[list[Any]], Any]) -> None:
        self._batches, self._concatenate = batches, concatenate
        self._remainder: Any = ()

    def take_rows(self, row_count: int) -> Any:
        parts = []
        while row_count:
            batch = self._remainder if len(self._remainder) else next(self._batches)
            parts.append(part := batch[:row_count])
            self._remainder, row_count = batch[len(part) :], row_count - len(part)
        return self._concatenate(parts)
