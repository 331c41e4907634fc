"""The mapping from a table's stored fields to columns. A field of lists gives several columns."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array, IndexArray
from streampca.errors import StreamPCAError
from streampca.formatting import format_list
from streampca.schema.features import Features

# The number of lists from which the length of a field's lists is inferred.
LIST_SAMPLE_ROWS = 64
RAGGED_LISTS = "lists of unequal length"
# The names that an unnamed index has after a round trip through a CSV file.
_UNNAMED_INDEX_NAME = re.compile(r"(Unnamed: \d+(\.\d+)*)?")
# Integer lists up to this length are typically labels, sizes or bounding boxes.
_MAX_METADATA_LIST_SIZE = 4
# Such as id, user_id, "Sample ID" and PassengerId.
_IDENTIFIER_NAME = re.compile(r"(?i:(?:.*[ _.])?id)|.*[a-z]I[dD]")
SPARK_VECTOR_KEYS = frozenset(["type", "size", "indices", "values"])


def is_identifier_name(name: str) -> bool:
    return bool(_IDENTIFIER_NAME.fullmatch(name))


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED_INDEX_NAME.fullmatch(name))


class Field(NamedTuple):
    """One stored column. ``shape`` is the shape of each value: ``()`` unless they are lists."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    # A description of the values for error messages, if they are not real numbers.
    non_numeric_type: str | None = None
    is_index: bool = False
    # Whether it stores integers, although ``dtype`` is a float type that can hold NaN.
    is_integer: bool = False
    # Whether its values are strings, which are parsed as numbers if it is selected.
    is_string: bool = False
    # Whether its pandas label is a number, of which ``name`` is the text.
    has_numeric_label: bool = False

    @property
    def has_integers(self) -> bool:
        return self.is_integer or self.dtype.kind in "iu"

    @property
    def is_identifier(self) -> bool:
        return self.has_integers and not self.shape and is_identifier_name(self.name)

    @staticmethod
    def create_string(name: str) -> Field:
        return Field(name, np.dtype(np.float64), non_numeric_type="text", is_string=True)

    @staticmethod
    def create_non_numeric(name: str, description: str) -> Field:
        return Field(name, np.dtype(object), non_numeric_type=description)


class ColumnRun(NamedTuple):
    """Adjacent output columns: numbers, or ``elements`` (None: all) of a list or string field."""

    fields: list[int]
    elements: IndexArray | None = None


class FieldSelection(NamedTuple):
    """How to assemble the selected columns. ``fields`` are the ones to read, in stored order."""

    runs: list[ColumnRun]
    fields: list[int]
    dtype: np.dtype[Any]
    # The number of values in one row of ``fields``, including list elements that are not selected.
    stored_value_count: int


class TableSchema:
    """The fields of a table and their columns. Create it with `create_table_schema`.

    If ``has_names`` is false, the name of each field is only its index.
    """

    def __init__(self, fields: tuple[Field, ...], has_names: bool) -> None:
        self.fields, self.has_names = fields, has_names
        # The number of columns that each field gives.
        self.field_sizes = sizes = [math.prod(field.shape) for field in fields]
        self._field_offsets = [0, *accumulate(sizes)]
        self._field_by_column = np.repeat(np.arange(len(fields)), sizes)
        self.column_count = self._field_offsets[-1]
        self._labels = tuple(
            f"{field.name}[{element}]" if field.shape else field.name
            for field, size in zip(fields, sizes, strict=True)
            for element in range(size)
        )
        self.names = self._labels if has_names or any(field.shape for field in fields) else None
        self._selection_cache: dict[bytes, FieldSelection] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern_schema, (self.fields, self.has_names)

    @cached_property
    def numeric_features(self) -> Features:
        """The columns used when the user selects and excludes none."""
        return self._create_features(self._find_default_fields(()))

    def get_numeric_features(self, fitted: Features) -> Features:
        """`numeric_features`, with the identifiers that ``fitted`` did not leave out."""
        if fitted.names is None:
            return self.numeric_features
        return self._create_features(self._find_default_fields((), fitted))

    def get_default_features(
        self, excluded: IndexArray, label: str, fitted: Features | None = None
    ) -> Features:
        """The columns used when the user only gives the ``excluded`` columns."""
        excluded_counts = np.bincount(self._field_by_column[excluded], minlength=len(self.fields))
        excluded_fields = np.flatnonzero(excluded_counts == self.field_sizes).tolist()
        fields = self._find_default_fields(excluded_fields, fitted)
        list_names = [repr(self.fields[i].name) for i in fields if not self._is_scalar(i)]
        if len(list_names) > 1:
            raise StreamPCAError(
                f"{label} has several list columns: {format_list(list_names)}. Select which to "
                f"use with columns=."
            )
        return self._create_features(fields)

    def _find_default_fields(
        self, excluded_fields: Sequence[int], fitted: Features | None = None
    ) -> list[int]:
        """The only list field if there is exactly one, or else every numeric field.

        A state from release 0.1.0 uses identifiers, inner index levels and short integer lists,
        and ``fitted`` continues that.
        """

        def is_left_out(index: int) -> bool:
            return fitted is None or self._labels[self._field_offsets[index]] in fitted.left_out

        index_levels = self._find_index_levels()
        numeric = [
            index
            for index, field in enumerate(self.fields)
            if not (field.non_numeric_type or field.is_index)
            and not (index == 0 and is_unnamed(field.name))
            and not ((field.is_identifier or index in index_levels) and is_left_out(index))
        ]
        lists = [i for i in numeric if not self._is_scalar(i) and i not in excluded_fields]
        if lists and (float_count := len(self.list_float_fields(excluded_fields))) > 1:
            max_size = max(_MAX_METADATA_LIST_SIZE, float_count)
            lists = [
                i
                for i in lists
                if not (
                    self.fields[i].has_integers
                    and self.field_sizes[i] <= max_size
                    and is_left_out(i)
                )
            ]
        return (
            lists if len(lists) == 1 else [i for i in numeric if i in lists or self._is_scalar(i)]
        )

    def _find_index_levels(self) -> list[int]:
        """The unnamed fields before the first named numeric one, as a MultiIndex has in CSV."""
        levels: list[int] = []
        for index, field in enumerate(self.fields):
            if is_unnamed(field.name):
                # After a named level, an unnamed column of floats is more probably data.
                if len(levels) == index or field.has_integers:
                    levels.append(index)
            elif not (field.non_numeric_type or field.is_identifier):
                return levels
        return []

    def list_float_fields(self, excluded_fields: Collection[int]) -> list[int]:
        """The scalar fields that may hold measurements, without ``excluded_fields``."""
        return [
            index
            for index, field in enumerate(self.fields)
            if field.dtype.kind == "f"
            and not (field.shape or field.non_numeric_type or field.is_index or field.is_integer)
            and index not in excluded_fields
        ]

    def _is_scalar(self, field_index: int) -> bool:
        return not self.fields[field_index].shape

    def _is_converted_alone(self, field_index: int) -> bool:
        return self.fields[field_index].is_string or not self._is_scalar(field_index)

    def _create_features(self, fields: list[int]) -> Features:
        is_used = np.isin(self._field_by_column, fields)
        left_out = tuple(self._labels[column] for column in np.flatnonzero(~is_used))
        all_columns = Features(self.column_count, self.column_count, self.names, None, left_out)
        return all_columns.take(np.flatnonzero(is_used))

    def locate_features(self, features: Features, label: str, owner: str) -> IndexArray | None:
        """`Features.locate_in_table`, where pandas' default labels 0, 1, 2, ... are labels too."""
        is_one_unnamed = (features.names is None) != (self.names is None)
        if is_one_unnamed and all(field.has_numeric_label for field in self.fields):
            default_labels = tuple(map(str, range(self.column_count)))
            if features.names and {*features.names} <= {*default_labels}:
                if features.source_column_count == self.column_count:
                    return features.locate_columns(self.column_count, default_labels, label, owner)
            elif self.names and self.names != default_labels and {*self.names} == {*default_labels}:
                raise StreamPCAError(
                    f"{label} has the column labels {format_list(self.names)}, but the columns of "
                    f"{owner} are unnamed, so their order is ambiguous. Sort the columns by label, "
                    "or convert the frame to an array."
                )
        return features.locate_in_table(self.numeric_features, self.names, label, owner)

    def get_field_index(self, column: int) -> int:
        return int(self._field_by_column[column])

    def resolve_labels(self, keys: list[Any], option: str) -> list[Any]:
        """``keys`` with each number that is a pandas label replaced by that field's name."""
        labels = {field.name for field in self.fields if field.has_numeric_label}
        numbers = [key for key in keys if isinstance(key, Real) and not isinstance(key, bool)]
        names = {
            key: name
            for key in (numbers if labels and self.has_names else ())
            for name in (str(key), str(float(key)))
            if name in labels
        }
        if names and (others := [key for key in numbers if key not in names]):
            raise StreamPCAError(
                f"{option} has both the column label {next(iter(names))} and {others[0]}, which is "
                "not a label. Pass only labels, or select by position with a slice or a mask."
            )
        return [names.get(key, key) if isinstance(key, Real) else key for key in keys]

    def get_column_group(self, name: str) -> IndexArray | None:
        """The columns of the list field called ``name``, if there is one."""
        matches = [i for i, field in enumerate(self.fields) if field.name == name and field.shape]
        return np.flatnonzero(self._field_by_column == matches[0]) if matches else None

    def select_fields(self, columns: IndexArray | None, label: str) -> FieldSelection:
        """The fields that store ``columns`` (None: all). Raises if one of them is not numeric."""
        key = b"all" if columns is None else columns.tobytes()
        if key not in self._selection_cache:
            selected = np.arange(self.column_count) if columns is None else columns
            self._selection_cache[key] = self._build_selection(selected, label)
        return self._selection_cache[key]

    def _build_selection(self, columns: IndexArray, label: str) -> FieldSelection:
        column_fields: list[int] = self._field_by_column[columns].tolist()
        fields = sorted({*column_fields})
        for field in (self.fields[index] for index in fields):
            if field.non_numeric_type and not field.is_string:
                raise StreamPCAError(
                    f"Column {field.name!r} of {label} contains {field.non_numeric_type}, not real "
                    f"numbers. Convert it to a numeric type, or do not select it."
                )
        runs, stop = [], 0
        for list_field, group in groupby(
            column_fields, lambda i: i if self._is_converted_alone(i) else None
        ):
            run = ColumnRun(list(group))
            start, stop = stop, stop + len(run.fields)
            if list_field is not None:
                elements = columns[start:stop] - self._field_offsets[list_field]
                is_whole = np.array_equal(elements, np.arange(self.field_sizes[list_field]))
                run = ColumnRun([list_field], None if is_whole else elements)
            runs.append(run)
        dtypes = {self.fields[index].dtype for index in fields}
        value_count = sum(self.field_sizes[index] for index in fields)
        return FieldSelection(runs, fields, np.result_type(*dtypes or [np.float64]), value_count)

    def assemble_rows(
        self,
        selection: FieldSelection,
        read_scalar_fields: Callable[[list[int]], Array],
        read_single_field: Callable[[int], Array],
    ) -> Array:
        """The selected columns as one 2-D array. Both functions return 2-D arrays.

        ``read_single_field`` is called for a field of lists or strings.
        """
        parts = []
        for fields, elements in selection.runs:
            is_alone = self._is_converted_alone(fields[0])
            part = read_single_field(fields[0]) if is_alone else read_scalar_fields(fields)
            parts.append(part if elements is None else part.take(elements, axis=1))
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def resolve_kept_field(self, key: Any, label: str) -> int:
        """The index of the field that one entry of the ``keep`` option names."""
        names = [field.name for field in self.fields] if self.has_names else None
        fields = Features.from_count(len(self.fields), names)
        try:
            return int(fields.resolve_columns(self.resolve_labels([key], "keep"), "keep")[0])
        except StreamPCAError as error:
            raise StreamPCAError(f"In {label}, {error}") from None


@lru_cache(maxsize=16)
def _intern_schema(fields: tuple[Field, ...], has_names: bool) -> TableSchema:
    """The files of a directory usually have the same fields, so they share one schema object."""
    return TableSchema(fields, has_names)


def create_table_schema(fields: Iterable[Field], label: str, has_names: bool = True) -> TableSchema:
    """Raises if two fields have the same name."""
    fields = tuple(fields)
    if len({field.name for field in fields}) < len(fields):
        name_counts = Counter(field.name for field in fields)
        duplicates = [repr(name) for name, count in name_counts.items() if count > 1]
        raise StreamPCAError(
            f"{label} has more than one column named {format_list(duplicates)}. Give each column "
            f"a unique name."
        )
    return _intern_schema(fields, has_names)


def find_majority[T](sizes: Sequence[T]) -> T | None:
    """The size of more than half of the lists, so that one wrong list does not hide a field."""
    most_common = Counter(sizes).most_common(1)
    return most_common[0][0] if most_common and 2 * most_common[0][1] > len(sizes) else None


def create_list_length_error(
    field: Field, label: str, row: int, length: int, expected_length: int
) -> StreamPCAError:
    return StreamPCAError(
        f"Column {field.name!r} of {label} has a list of {length:,} values at row {row}, but its "
        f"other lists have {expected_length:,}. All its lists must have the same length."
    )
