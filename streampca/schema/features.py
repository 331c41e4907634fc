"""Which columns a state describes, and how to locate them in other data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streampca.array_types import IndexArray
from streampca.errors import InvalidValueError, StreamPCAError
from streampca.formatting import format_list
from streampca.schema.grid import Grid
from streampca.schema.labels import get_labels
from streampca.schema.quantity import UNKNOWN_QUANTITY, Quantity


class NumericLabel(int):
    """An integer parsed from text: a column name if that name exists, otherwise a position."""


@dataclass(frozen=True)
class Features:
    """The columns that a state describes, and their positions in the source.

    It is available as ``moments.features``.

    Attributes
    ----------
    count : int
        The number of features, p.
    source_column_count : int
        The number of columns in the source, before selection.
    names : tuple of str, length p, or None
        The feature names, or None if the source had none.
    positions : tuple of int, length p, or None
        The source column of each feature, or None if all columns are used in order.
    left_out : tuple of str
        The named columns that were excluded by default, such as non-numeric ones.
    grid : Grid or None
        The dimensions and coordinates that the source's columns were flattened from.
    is_l2_subset : bool
        Whether these are only some of the columns that the rows were normalized with.
    is_selected : bool
        Whether ``columns`` chose them, so that later data may have additional columns.
    quantity : Quantity
        The ``variable``, ``units`` and ``calendar`` of the source, each None if it had none.

    Examples
    --------
    >>> import streampca as sp
    >>> features = sp.accumulate([[1, 2, 3], [4, 5, 7]], columns=[2, 0]).features
    >>> features.count, features.source_column_count, features.positions
    (2, 3, (2, 0))
    """

    count: int
    source_column_count: int
    names: tuple[str, ...] | None = None
    positions: tuple[int, ...] | None = None
    left_out: tuple[str, ...] = field(default=(), compare=False)
    grid: Grid | None = field(default=None, compare=False)
    is_l2_subset: bool = field(default=False, compare=False)
    is_selected: bool = field(default=False, compare=False)
    quantity: Quantity = field(default=UNKNOWN_QUANTITY, compare=False)

    @staticmethod
    def from_count(column_count: int, names: Sequence[str] | None = None) -> Features:
        return Features(column_count, column_count, None if names is None else tuple(names))

    def take(self, columns: IndexArray) -> Features:
        selected: list[int] = columns.tolist()
        if selected == list(range(self.count)):
            return self
        names = None if self.names is None else tuple(self.names[i] for i in selected)
        positions = selected if self.positions is None else [self.positions[i] for i in selected]
        return replace(self, count=len(selected), names=names, positions=tuple(positions))

    def get_label(self, index: int) -> str:
        """A feature's name, or else its column number in the source."""
        if self.names is not None:
            return self.names[index]
        return str(index if self.positions is None else self.positions[index])

    def describe_invalid_value(self, error: InvalidValueError) -> StreamPCAError:
        """Create the error for a value in an earlier batch, whose column indexes these features."""
        column = error.column if self.positions is None else self.positions[error.column]
        names = None if self.names is None else {column: self.names[error.column]}
        return error.to_error(error.label or "An earlier batch", error.row, column, names)

    def resolve_columns(self, columns: Any, option: str = "columns") -> IndexArray:
        """Positions for names, positions, a slice or a mask, in the order given."""
        if isinstance(columns, slice):
            return np.arange(self.count)[columns]
        if getattr(columns, "dtype", None) == np.dtype(bool) and self.grid and np.ndim(columns):
            columns = self._flatten_mask(columns, self.grid, option)
        is_scalar = isinstance(columns, str) or not hasattr(columns, "__iter__")
        items = [columns] if is_scalar else list(columns)
        if items and all(isinstance(item, bool | np.bool_) for item in items):
            if len(items) != self.count:
                raise StreamPCAError(
                    f"{option} is a mask of {len(items):,} entries, but there are "
                    f"{self.count:,} columns."
                )
            return np.flatnonzero(items)
        index_by_name = {name: position for position, name in enumerate(self.names or ())}
        positions = [self._resolve_column(item, index_by_name, option) for item in items]
        if duplicates := [position for position, count in Counter(positions).items() if count > 1]:
            raise StreamPCAError(f"{option} names column {format_list(duplicates)} more than once.")
        return np.array(positions, np.intp)

    def _flatten_mask(self, mask: Any, grid: Grid, option: str) -> Any:
        """A mask on ``grid``, aligned by its coordinates if it has any, for each feature."""
        values = np.asarray(mask)
        if not hasattr(mask, "dims") and values.ndim == 1:
            return values
        values = grid.align_array(values, *get_labels(mask), option)
        if values.shape != grid.shape:
            if values.ndim == 1:
                return values
            raise StreamPCAError(
                f"{option} is a mask of shape {values.shape}, but the samples have shape "
                f"{grid.shape}."
            )
        return values.ravel()[slice(None) if self.positions is None else list(self.positions)]

    def select_columns(self, columns: Any, exclude: Any) -> IndexArray:
        """The positions of ``columns`` (None: all) that are not in ``exclude``."""
        positions = self.resolve_columns(slice(None) if columns is None else columns)
        if exclude is None:
            return positions
        return positions[~np.isin(positions, self.resolve_columns(exclude, "exclude"))]

    def _resolve_column(self, item: Any, index_by_name: dict[str, int], option: str) -> int:
        if isinstance(item, NumericLabel) and str(item) in index_by_name:
            return index_by_name[str(item)]
        if isinstance(item, str):
            if item in index_by_name:
                return index_by_name[item]
            description = f"are {format_list(self.names, 12)}" if self.names else "have no names"
            raise StreamPCAError(f"{option} names {item!r}, but the columns {description}.")
        if not isinstance(item, int | np.integer) or isinstance(item, bool):
            raise StreamPCAError(f"{option} takes names, positions or a mask, not {item!r}.")
        if not -self.count <= item < self.count:
            raise StreamPCAError(
                f"{option} names column {item}, but there are only {self.count:,} columns."
            )
        return int(item) % self.count

    def locate_columns(
        self, column_count: int, names: Sequence[str] | None, data_label: str, owner: str
    ) -> IndexArray | None:
        """Find these features in other data. Return None if they are all its columns, in order.

        Named columns are matched by name. Unnamed data must have either ``source_column_count``
        columns, from which ``positions`` are selected, or exactly ``count``.
        """
        if self.names is not None and names is not None:
            if tuple(names) == self.names:
                return None
            index_by_name = {name: position for position, name in enumerate(names)}
            if missing_names := [repr(name) for name in self.names if name not in index_by_name]:
                raise StreamPCAError(
                    f"{data_label} lacks the column {format_list(missing_names)} of {owner}. "
                    f"Its columns are {format_list(names, 12)}."
                )
            return np.array([index_by_name[name] for name in self.names], np.intp)
        if self.positions is not None and column_count == self.source_column_count:
            return np.array(self.positions, np.intp)
        if column_count != self.count:
            selection_note = f" (chosen from {self.source_column_count})" if self.positions else ""
            raise StreamPCAError(
                f"{data_label} has {column_count} features, but {owner} has "
                f"{self.count}{selection_note}."
            )
        return None

    def locate_in_table(
        self, numeric: Features, names: Sequence[str] | None, data_label: str, owner: str
    ) -> IndexArray | None:
        """`locate_columns` for a table, whose ``numeric`` columns may match an unnamed array."""
        is_unnamed = self.names is None or names is None
        if (
            is_unnamed
            and numeric.positions
            and numeric.source_column_count != self.source_column_count
        ):
            numeric_indices = self.locate_columns(numeric.count, None, data_label, owner)
            return np.array(numeric.positions, np.intp)[
                slice(None) if numeric_indices is None else numeric_indices
            ]
        return self.locate_columns(numeric.source_column_count, names, data_label, owner)

    def locate_total_columns(
        self, numeric: Features, columns: IndexArray | None, data_label: str
    ) -> tuple[IndexArray | None, IndexArray | None]:
        """The columns to read for row totals, and the indices of ``columns`` among them."""
        if numeric.count != (expected_count := self.source_column_count - len(self.left_out)):
            raise StreamPCAError(
                f"normalize_total sums each row over the {expected_count:,} numeric columns "
                f"of the fitted data, but {data_label} has {numeric.count:,}."
            )
        if numeric.positions is None:
            return None, columns
        total_columns = np.array(numeric.positions, np.intp)
        columns = np.arange(numeric.source_column_count) if columns is None else columns
        if not np.isin(columns, total_columns).all():
            raise StreamPCAError(
                f"normalize_total sums each row over the columns of {data_label} that are used by "
                "default, so columns cannot select any others."
            )
        return total_columns, total_columns.searchsorted(columns)

    def check_no_extra_columns(
        self, names: Sequence[str] | None, data_label: str, owner: str
    ) -> None:
        """Raise if ``names`` has columns that would be ignored although no selection was made."""
        uses_all_columns = self.count + len(self.left_out) == self.source_column_count
        if (
            self.names is not None
            and names is not None
            and uses_all_columns
            and not self.is_selected
        ):
            known_names = {*self.names, *self.left_out}
            if extra_names := [repr(name) for name in names if name not in known_names]:
                raise StreamPCAError(
                    f"{data_label} has the column {format_list(extra_names)}, which {owner} lacks."
                )

    def find_permutation(self, other: Features) -> IndexArray | None:
        """How to reorder another state's features to match these; an error if they differ."""
        if self.grid and other.grid and self.source_column_count == other.source_column_count:
            permutation = self.grid.find_permutation(other.grid, "The second state", "the first")
            if permutation is not None:
                positions = tuple(permutation[list(self.positions or range(self.count))].tolist())
                return replace(self, positions=positions, names=None, grid=None).find_permutation(
                    other
                )
        if self.count != other.count:
            raise StreamPCAError(
                f"The states disagree: one has {self.count} features and the other {other.count}."
            )
        if self.names is not None and other.names is not None:
            return self.locate_columns(other.count, other.names, "The second state", "the first")
        if self.positions is None and other.positions is None:
            return None
        # A state with no selection and another column count is assumed to hold the selected ones.
        if (
            None in (self.positions, other.positions)
            and self.source_column_count != other.source_column_count
        ):
            return None
        own_positions, other_positions = (
            list(features.positions or range(features.count)) for features in (self, other)
        )
        if sorted(own_positions) != sorted(other_positions):
            raise StreamPCAError(
                f"The states disagree: one has the columns {format_list(own_positions)} and "
                f"the other {format_list(other_positions)}."
            )
        return (
            None
            if own_positions == other_positions
            else np.argsort(other_positions)[np.argsort(np.argsort(own_positions))]
        )
