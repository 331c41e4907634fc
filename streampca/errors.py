"""The exceptions for invalid input or a failing environment, as opposed to bugs."""

import math
from collections.abc import Mapping, Sequence


class StreamPCAError(ValueError):
    """The data, a file or an option cannot be used. The message says why, and what to change.

    Where applicable, the exception is also a `FileNotFoundError`, `OSError`, `MemoryError` or
    `ImportError`.

    Examples
    --------
    >>> import streampca as sp
    >>> try:
    ...     sp.load("no-such-model.npz")
    ... except sp.StreamPCAError as error:
    ...     print(isinstance(error, FileNotFoundError), error)
    True no-such-model.npz does not exist.
    """


# The built-in base comes first: in the other order, these do not survive Dask's pickling.
class NotFoundError(FileNotFoundError, StreamPCAError):
    """A path or URL does not exist."""


class ReadError(OSError, StreamPCAError):
    """Stored data is corrupt, absent or unreachable."""


class IncompleteError(ReadError):
    """Stored data appears to be partially written."""


class WriteError(OSError, StreamPCAError):
    """An output could not be written. The previous output, if any, is unchanged."""


class BudgetError(MemoryError, StreamPCAError):
    """A job does not fit in the budget set by the ``memory`` option."""


class MissingExtraError(ImportError, StreamPCAError):
    """An optional dependency is not installed."""


class MissingValueError(StreamPCAError):
    """The source ``label`` has NaN at ``location``, and ``missing`` does not allow it."""

    label: str
    location: str

    @staticmethod
    def create(label: str, location: str, markers: Sequence[str] = ()) -> MissingValueError:
        """``markers`` are the attributes by which the source reads stored values as NaN."""
        cause = f"Its missing values are marked by {' and '.join(markers)}. " if markers else ""
        error = MissingValueError(
            f"{label} has NaN {location}. {cause}Fix the data{' or its attributes' * bool(markers)}"
            ', or pass missing="drop" (exclude such rows), missing="drop_columns" (exclude such '
            'columns) or missing="mean" (impute).'
        )
        error.label, error.location = label, location
        return error


def add_missing_markers(
    error: Exception, markers_by_label: Mapping[str, Sequence[str]]
) -> Exception:
    """If ``error`` reports NaN in a labeled source, name what marks missing values there."""
    if isinstance(error, MissingValueError):
        for label, markers in markers_by_label.items():
            # A message capitalizes the label of data in memory.
            if error.label in (label, label[:1].upper() + label[1:]):
                return error.create(error.label, error.location, markers)
    return error


def create_missing_extra_error(purpose: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"{purpose} needs the '{extra}' extra, streampca[{extra}]. "
        f"In the streampca source directory, run: pip install '.[{extra}]'"
    )


# Squares of larger values, summed over many rows, would overflow float64.
MAX_ABS_VALUE = 1e140


class InvalidValueError(Exception):
    """An invalid value at ``row`` and ``column`` of a batch. Callers convert it with `to_error`.

    If ``label`` is set, the value was in an earlier batch, and ``row`` is its row in that source.
    """

    def __init__(self, row: int, column: int, value: float, label: str | None = None) -> None:
        super().__init__(row, column, value, label)
        self.row, self.column, self.value, self.label = row, column, value, label

    def to_error(
        self, name: str, row: int, column: int, names: Sequence[str] | Mapping[int, str] | None
    ) -> StreamPCAError:
        label = f"{column}" if names is None else f"{column} ({names[column]!r})"
        location = f"at row {row}, column {label}"
        if math.isnan(self.value):
            return MissingValueError.create(name, location)
        if math.isinf(self.value):
            return StreamPCAError(
                f"{name} has infinity {location}. Only finite values can be used."
            )
        if abs(self.value) <= MAX_ABS_VALUE:
            return StreamPCAError(
                f"{name} has the value {self.value:.6g} {location}, but log1p needs values "
                "above -1. Fix the data, or change preprocess."
            )
        return StreamPCAError(
            f"{name} has {self.value:.3g} {location}. Values beyond ±{MAX_ABS_VALUE:g} would "
            "overflow when squared; rescale the column."
        )
