"""Numbers that a table stores as strings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.array_types import Array
from streampca.errors import StreamPCAError

MISSING_VALUES = (
    *("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "-nan", "-NaN"),
    *("NULL", "null", "Null", "None", "<NA>", "#N/A", "#NA", "\\N"),
)


def parse_text_column(values: Sequence[Any], name: str, label: str, first_row: int) -> Array:
    """Shape (n, 1), with NaN for None and for `MISSING_VALUES`."""
    numbers = np.full((len(values), 1), np.nan)
    for row, value in enumerate(values):
        try:
            # float() accepts an identifier such as 2024_01.
            numbers[row] = float(value.replace("_", "?"))
        except ValueError, TypeError, AttributeError:
            if value is not None and str(value).strip() not in MISSING_VALUES:
                raise StreamPCAError(
                    f"Column {name!r} of {label} contains text, not real numbers: "
                    f"{str(value)[:60]!r} at row {first_row + row}. Correct the value, or do not "
                    "select the column."
                ) from None
    return numbers
