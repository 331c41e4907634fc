"""One interface to in-memory pandas, Polars and Arrow tables. No library is imported eagerly.

narwhals identifies a frame's library. Frames are then read through their own methods, because
wrapping one in narwhals makes a small `Accumulator.update` 30% to 100% slower.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from streampca.array_types import Array, IndexArray
from streampca.batches.pandas import (
    LIST_VALUE_TYPES,
    convert_scalar_columns,
    convert_single_column,
    infer_schema,
    list_values,
)
from streampca.batches.validation import to_real_array
from streampca.errors import StreamPCAError, create_missing_extra_error
from streampca.schema.table import LIST_SAMPLE_ROWS, TableSchema

if TYPE_CHECKING:
    import pyarrow as pa


class Frame(ABC):
    """A table whose first row has the index ``first_row``.

    If ``schema`` is given, ``data`` may lack the fields that are never requested.
    """

    def __init__(
        self, data: Any, label: str, first_row: int = 0, schema: TableSchema | None = None
    ) -> None:
        self.data, self.label, self.first_row = data, label, first_row
        self.schema = schema or self._infer_schema()

    def __len__(self) -> int:
        return len(self.data)

    def slice_rows(self, start: int, stop: int) -> Self:
        """Rows ``start:stop``, which keep their indices."""
        data = self._slice_data(start - self.first_row, stop - self.first_row)
        return type(self)(data, self.label, start, self.schema)

    def list_index_names(self) -> list[str]:
        """The name by which each level of the index can be kept, or "" if a field has it."""
        return []

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        """The first values of each of ``fields``, with None for a null."""
        head = self.slice_rows(self.first_row, self.first_row + LIST_SAMPLE_ROWS)
        return head._list_values(fields)

    def _list_values(self, fields: list[int]) -> list[list[Any]]:
        return [column.to_pylist() for column in self.to_arrow(fields).columns]

    @abstractmethod
    def to_array(self, columns: IndexArray | None) -> Array:
        """These columns (None: all) as a 2-D array, with NaN for missing values."""

    @abstractmethod
    def to_arrow(self, fields: Sequence[int]) -> pa.Table:
        """These fields as they are stored. Indices past the last field are levels of the index."""

    @abstractmethod
    def _infer_schema(self) -> TableSchema: ...

    @abstractmethod
    def _slice_data(self, start: int, stop: int) -> Any: ...


class _ArrowFrame(Frame):
    """An Arrow table or record batch."""

    def to_array(self, columns: IndexArray | None) -> Array:
        from streampca.batches.arrow import convert_record_batch, to_record_batch

        selection = self.schema.select_fields(columns, self.label)
        batch = to_record_batch(self._select_as_arrow(self.data, selection.fields))
        return convert_record_batch(batch, self.schema, selection, self.label, self.first_row)

    def to_arrow(self, fields: Sequence[int]) -> pa.Table:
        import pyarrow as pa

        return pa.table(self._select_as_arrow(self.data, list(fields)))

    def _infer_schema(self) -> TableSchema:
        try:
            from streampca.batches.arrow import convert_schema
        except ModuleNotFoundError:
            raise create_missing_extra_error(f"Reading {self.label}", "tables") from None
        return convert_schema(self._get_arrow_schema(), self._read_field, self.label)

    def _read_field(self, field: int) -> Iterator[pa.Array]:
        from streampca.batches.arrow import to_record_batch

        for start in range(0, len(self), LIST_SAMPLE_ROWS):
            data = self._slice_data(start, start + LIST_SAMPLE_ROWS)
            yield to_record_batch(self._select_as_arrow(data, [field])).column(0)

    def _slice_data(self, start: int, stop: int) -> Any:
        return self.data.slice(start, stop - start)

    def _get_arrow_schema(self) -> pa.Schema:
        return self.data.schema

    def _select_as_arrow(self, data: Any, fields: list[int]) -> pa.Table | pa.RecordBatch:
        return data.select(fields)


class _PolarsFrame(_ArrowFrame):
    """A Polars frame, which is converted to Arrow one batch at a time."""

    def _get_arrow_schema(self) -> pa.Schema:
        return _convert_polars_frame(self.data.head(0)).schema

    def _select_as_arrow(self, data: Any, fields: list[int]) -> pa.Table:
        is_whole = fields == list(range(data.width))
        return _convert_polars_frame(data if is_whole else data[:, fields])


def _convert_polars_frame(data: Any) -> pa.Table:
    # Arrow rejects 128-bit integers. Searching for them first would slow every small update.
    with suppress(ValueError):
        return data.to_arrow()
    too_wide = (column for column in data.get_columns() if "Int128" in str(column.dtype))
    return data.with_columns(column.cast(float) for column in too_wide).to_arrow()


class PandasFrame(Frame):
    """A pandas frame, which may have object columns, an index and labels that are not strings."""

    def list_index_names(self) -> list[str]:
        field_names = {field.name for field in self.schema.fields}
        names = ("index" if name is None else str(name) for name in self.data.index.names)
        return ["" if name in field_names else name for name in names]

    def to_array(self, columns: IndexArray | None) -> Array:
        selection = self.schema.select_fields(columns, self.label)
        return self.schema.assemble_rows(
            selection, self._read_scalar_fields, self._read_single_field
        )

    def to_arrow(self, fields: Sequence[int]) -> pa.Table:
        import pyarrow as pa

        field_count, arrays = len(self.schema.fields), {}
        for field in fields:
            if field < field_count:
                name, column = self.schema.fields[field].name, self._select([field]).iloc[:, 0]
            else:
                name = self.list_index_names()[field - field_count]
                column = self.data.index.get_level_values(field - field_count)
            try:
                arrays[name] = pa.array(column, from_pandas=True)
            except pa.ArrowException as error:
                raise StreamPCAError(
                    f"keep names column {name!r} of {self.label}, which cannot be converted to "
                    f"Arrow: {error}"
                ) from None
        return pa.table(arrays)

    def _infer_schema(self) -> TableSchema:
        return infer_schema(self.data, self.label)

    def _slice_data(self, start: int, stop: int) -> Any:
        return self.data.iloc[start:stop]

    def _select(self, fields: list[int]) -> Any:
        if self.data.shape[1] < len(self.schema.fields):
            index_by_name = {str(name): index for index, name in enumerate(self.data.columns)}
            fields = [index_by_name[self.schema.fields[field].name] for field in fields]
        is_whole = fields == list(range(self.data.shape[1]))
        return self.data if is_whole else self.data.iloc[:, fields]

    def _read_scalar_fields(self, fields: list[int]) -> Array:
        return convert_scalar_columns(self._select(fields), self.label, self.first_row)

    def _list_values(self, fields: list[int]) -> list[list[Any]]:
        return [list_values(column) for _, column in self._select(fields).items()]

    def _read_single_field(self, field: int) -> Array:
        column = self._select([field]).iloc[:, 0]
        return convert_single_column(column, self.schema.fields[field], self.label, self.first_row)


# Detection is too slow to repeat for each small batch.
_adapter_by_type: dict[type, type[Frame] | None] = {}


def _find_adapter(data: object) -> type[Frame] | None:
    # Arrays and paths must not import narwhals. The class is tested, not the instance, because a
    # series has an attribute for each label of its index.
    if not hasattr(data_type := type(data), "columns"):
        return None
    if data_type not in _adapter_by_type:
        _adapter_by_type[data_type] = _detect_adapter(data)
    return _adapter_by_type[data_type]


def _detect_adapter(data: object) -> type[Frame] | None:
    from narwhals.stable.v2 import dependencies

    if dependencies.is_narwhals_dataframe(data):
        return None
    if dependencies.is_pandas_like_dataframe(data):
        return PandasFrame
    if dependencies.is_polars_dataframe(data):
        return _PolarsFrame
    pa = dependencies.get_pyarrow()
    return _ArrowFrame if pa and isinstance(data, pa.Table | pa.RecordBatch) else None


def is_frame(data: object) -> bool:
    return _find_adapter(data) is not None


def is_pandas_frame(data: object) -> bool:
    return _find_adapter(data) is PandasFrame


def wrap_frame(data: object, label: str, first_row: int = 0) -> Frame:
    """``data`` must satisfy `is_frame`."""
    adapter = _find_adapter(data)
    assert adapter is not None
    return adapter(data, label, first_row)


def is_plain_frame(data: Any) -> bool:
    """Whether ``data`` is a pandas frame of numeric scalars, which can be treated as an array."""
    schema = wrap_frame(data, "the data frame").schema
    numeric_count = schema.numeric_features.count
    return is_pandas_frame(data) and numeric_count == schema.column_count == data.shape[1]


def series_to_frame(row: Any, names: tuple[str, ...] | None) -> Any:
    """A series indexed by some of ``names`` as a frame of one row, to align it; else None."""
    if names and hasattr(row, "to_frame") and hasattr(row, "iloc") and {*row.index} & {*names}:
        return row.to_frame().T.infer_objects()
    return None


def stack_list_column(data: Any) -> Any:
    """A single column of lists, such as ``frame["embedding"]``, as rows; other data unchanged."""
    is_one_dimensional = len(getattr(data, "shape", ())) == 1
    if is_one_dimensional and str(getattr(data, "dtype", "")).lower().startswith(
        ("object", "list")
    ):
        values = np.asarray(data)
        if len(values) and isinstance(values[0], LIST_VALUE_TYPES):
            return to_real_array(list(values), "The list column")
    return data
