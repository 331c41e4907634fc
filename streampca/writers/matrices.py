"""A matrix with named rows and columns, as .npy, CSV or Parquet."""

import csv
import io
import re
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from streampca.array_types import FloatArray
from streampca.errors import create_missing_extra_error
from streampca.filesystem.markers import MARKER_KEY

# A spreadsheet evaluates text with these prefixes as a formula, unless it is a plain number.
_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER_PATTERN = r"^[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?$"


class Matrix(NamedTuple):
    """``rows`` and ``columns`` label ``values``. ``index_name`` heads the column of row labels."""

    index_name: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: FloatArray

    @property
    def header(self) -> list[str]:
        index_name = self.index_name
        while index_name in self.columns:
            index_name += "_"
        return [index_name, *self.columns]


def escape_formula(text: str) -> str:
    return (
        f"'{text}"
        if re.match(_FORMULA_PATTERN, text) and not re.match(_NUMBER_PATTERN, text)
        else text
    )


def write_csv(matrix: Matrix, file: IO[bytes]) -> None:
    def write_row(fields: list[object]) -> None:
        line = io.StringIO()
        csv.writer(line).writerow(fields)
        file.write(line.getvalue().encode())

    write_row([*map(escape_formula, matrix.header)])
    for name, row in zip(matrix.rows, matrix.values, strict=True):
        write_row(
            [escape_formula(name), *(None if value != value else value for value in row.tolist())]
        )


def write_parquet(matrix: Matrix, file: IO[bytes]) -> None:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError:
        raise create_missing_extra_error("Writing Parquet", "tables") from None
    columns = [pa.array(matrix.rows), *map(pa.array, np.ascontiguousarray(matrix.values.T))]
    table = pa.table(columns, names=matrix.header)
    with parquet.ParquetWriter(file, table.schema, use_dictionary=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({MARKER_KEY: "export"})
