"""Row-wise preprocessing steps, which are applied before accumulation and projection."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import IndexArray
from streampca.batches.devices import RowArray, get_namespace
from streampca.batches.sparse import (
    get_row_indices,
    is_sparse,
    replace_data,
    take_columns,
    to_dense,
)
from streampca.batches.validation import check_values, locate_invalid_value
from streampca.errors import InvalidValueError, StreamPCAError
from streampca.stats.underflow import MIN_VARIANCE

_NORMALIZE_TOTAL = "normalize_total"
_DEFAULT_TOTAL = 1e4


def parse_steps(steps: object) -> tuple[str, ...]:
    """Return the canonical names of ``steps``, an iterable or a comma-separated string."""
    names = steps.split(",") if isinstance(steps, str) else steps
    if not isinstance(names, Iterable):
        raise StreamPCAError(f"preprocess must be a step name or a list of them, not {steps!r}.")
    return tuple(map(_parse_step, names))


def _parse_step(step: object) -> str:
    name, colon, argument = str(step).strip().partition(":")
    if name in (_NORMALIZE_TOTAL, "log1p", "l2") and not colon:
        return name
    try:
        if name == _NORMALIZE_TOTAL and 0 < (total := float(argument)) < np.inf:
            return name if total == _DEFAULT_TOTAL else f"{name}:{total!r}"
    except ValueError:
        pass
    raise StreamPCAError(
        f'preprocess has no step {step!r}. The steps are "normalize_total" (to 10,000, or as in '
        '"normalize_total:1e6"), "log1p" and "l2".'
    )


def count_preselection_steps(steps: tuple[str, ...]) -> int:
    """Return the number of steps that precede column selection, because they sum every column."""
    return max(
        (i + 1 for i, step in enumerate(steps) if step.startswith(_NORMALIZE_TOTAL)), default=0
    )


class PreprocessingPipeline(NamedTuple):
    """Preprocessing for dense or sparse rows. ``select`` is applied after the row totals."""

    names: tuple[str, ...]
    select: IndexArray | None = None
    # If false, rows stay on their device, and an invalid value makes its row non-finite.
    is_checked: bool = True

    def __call__(self, rows: RowArray) -> RowArray:
        """Return new float64 rows. NaN stays NaN. An error's location refers to ``rows``."""
        split = count_preselection_steps(self.names)
        if split:
            rows = _apply_steps(rows, self.names[:split], self.is_checked)
        rows = take_columns(rows, self.select)
        try:
            return _apply_steps(rows, self.names[split:], self.is_checked, in_place=split > 0)
        except InvalidValueError as error:
            raise self.map_to_input_column(error) from None

    def map_to_input_column(self, error: InvalidValueError) -> InvalidValueError:
        column = error.column if self.select is None else int(self.select[error.column])
        return InvalidValueError(error.row, column, error.value, error.label)


def _apply_steps(
    rows: RowArray, steps: tuple[str, ...], is_checked: bool, in_place: bool = False
) -> RowArray:
    rows = rows if (sparse := is_sparse(rows)) or not is_checked else to_dense(rows)
    xp = get_namespace(rows)
    if steps and not in_place:
        if is_checked:
            check_values(rows, allow_nan=True)
        values = xp.astype(rows.data if sparse else rows, xp.float64)
        rows = replace_data(rows, values) if sparse else values
    values = rows.data if sparse else rows
    for step in steps:
        if step == "log1p":
            if is_checked and (out_of_domain := values <= -1).any():
                raise locate_invalid_value(rows, out_of_domain)
            xp.log1p(values, out=values)
            continue
        divisors = _sum_rows(rows, values**2 if step == "l2" else values, is_checked)
        if step == "l2" and is_checked and (is_tiny := divisors < MIN_VARIANCE).any():
            # An exact scaling, after which the squares of these rows do not underflow.
            _divide_rows(rows, np.where(is_tiny, 2.0**-600, 1.0))
            divisors = _sum_rows(rows, values**2, is_checked)
        total = float(step.partition(":")[2] or _DEFAULT_TOTAL)
        divisors = xp.sqrt(divisors) if step == "l2" else divisors / total
        divisors += divisors == 0
        _divide_rows(rows, divisors)
    return rows


def _sum_rows(rows: RowArray, terms: Any, is_checked: bool) -> Any:
    """Sum ``terms``, one for each stored value, over each row. NaN counts as 0."""
    if is_sparse(rows):
        return np.bincount(get_row_indices(rows), np.nan_to_num(terms), rows.shape[0])
    if not is_checked:
        xp = get_namespace(rows)
        sums = xp.nansum(terms, axis=1)
        return xp.where(xp.isinf(sums), np.nan, sums)
    return np.nansum(terms, axis=1) if np.isnan(sums := terms.sum(axis=1)).any() else sums


def _divide_rows(rows: RowArray, divisors: Any) -> None:
    if is_sparse(rows):
        rows.data /= np.repeat(divisors, np.diff(rows.indptr))
    else:
        rows /= divisors[:, np.newaxis]
