"""The base class of every `Tabular` source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np

from streampca.array_types import IndexArray
from streampca.schema.table import TableSchema
from streampca.sources.base import ReadCost, SourceInfo, SourceSchema

_FLOAT64 = np.dtype(np.float64)


@lru_cache(maxsize=16)
def create_source_schema(table: TableSchema, dtype: np.dtype[Any] = _FLOAT64) -> SourceSchema:
    """The dtype is float64 until `TableSource.prepare_columns` says which columns are read."""
    return SourceSchema(table.column_count, dtype, table.names, table=table)


@dataclass(frozen=True, eq=False)
class TableSource:
    """A source with fields of several types, of which only the requested ones are read."""

    info: SourceInfo

    @property
    def table_schema(self) -> TableSchema:
        table = self.info.schema.table
        assert table is not None
        return table

    def list_virtual_fields(self) -> list[str]:
        """Names that ``keep`` accepts besides the stored fields, and numbers after them."""
        return []

    def read_sample(self, fields: list[int]) -> list[list[Any]]:
        """The first values of each of ``fields``, or no lists if they are expensive to compute."""
        return []

    def resolve_kept_columns(self, keep: Sequence[Any]) -> tuple[int, ...]:
        table, virtual_fields = self.table_schema, self.list_virtual_fields()
        return tuple(
            len(table.fields) + virtual_fields.index(key)
            if key and key in virtual_fields
            else table.resolve_kept_field(key, self.info.label)
            for key in keep
        )

    def prepare_columns(
        self, columns: IndexArray | None, weight_column: IndexArray | None, kept: tuple[int, ...]
    ) -> Self:
        info, table = self.info, self.table_schema
        if weight_column is not None:
            table.select_fields(weight_column, info.label)  # Raises if it is not numeric.
        dtype = table.select_fields(columns, info.label).dtype
        row_bytes = (table.column_count if columns is None else len(columns)) * dtype.itemsize
        if dtype == info.schema.dtype and row_bytes == info.row_bytes:
            return self
        schema = create_source_schema(table, dtype)
        cost = ReadCost(info.cost.seconds_per_chunk, row_bytes)
        return replace(self, info=replace(info, schema=schema, cost=cost))
