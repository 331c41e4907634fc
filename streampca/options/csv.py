"""The ``csv_options`` option: the parts of a CSV file's layout that the user specifies."""

import codecs
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from streampca.errors import StreamPCAError


class CsvOptions(NamedTuple):
    """Validated ``csv_options``. None means that the key was not given."""

    delimiter: str | None = None
    decimal: str | None = None
    # An empty string disables quoting.
    quotechar: str | None = None
    header: bool | None = None
    # A number of leading lines, or the indices of the lines to skip, as in pandas.
    skip_rows: int | tuple[int, ...] | None = None
    encoding: str | None = None
    null_values: tuple[str, ...] | None = None

    def get_given(self) -> dict[str, Any]:
        """Return the keys that were given, as JSON values."""
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in self._asdict().items()
            if value is not None
        }

    def __repr__(self) -> str:
        return repr(self.get_given())


def _parse_character(value: object) -> str:
    if isinstance(value, str) and len(value) == 1 and value.isascii() and value not in "\r\n\0":
        return value
    raise ValueError


def _parse_header(value: object) -> bool:
    # pandas' header=0 means True, so integers are ambiguous.
    if isinstance(value, bool):
        return value
    raise ValueError


def _parse_line_count(value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError


def _parse_skip_rows(value: object) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple | range):
        return tuple(sorted(set(map(_parse_line_count, value))))
    return _parse_line_count(value)


def _parse_encoding(value: Any) -> str:
    "".encode(value)  # Raises LookupError unless it is a text encoding.
    return codecs.lookup(value).name


def _parse_null_values(value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple | set) else [value]
    if all(isinstance(each, str | Real) for each in values):
        return tuple(sorted(set(map(str, values))))
    raise ValueError


_PARSERS = {
    "delimiter": (_parse_character, "one ASCII character"),
    "decimal": (_parse_character, "one ASCII character"),
    "quotechar": (
        lambda value: value if value == "" else _parse_character(value),
        'one ASCII character, or "" for no quoting',
    ),
    "header": (_parse_header, "True or False"),
    "skip_rows": (_parse_skip_rows, "a number of lines, or a list of line indices"),
    "encoding": (_parse_encoding, 'the name of a text encoding, such as "latin-1"'),
    "null_values": (_parse_null_values, "a list of strings"),
}


def parse_csv_options(name: str, value: object) -> CsvOptions:
    if isinstance(value, CsvOptions):
        return value
    if not isinstance(value, Mapping):
        raise StreamPCAError(
            f'{name} must be a mapping such as {{"delimiter": ";"}}, not {value!r}.'
        )
    parsed: dict[str, Any] = {}
    for key, given in value.items():
        if key not in _PARSERS:
            raise StreamPCAError(f"{name} has no key {key!r}. Its keys are {', '.join(_PARSERS)}.")
        parse, expected = _PARSERS[key]
        try:
            parsed[key] = parse(given)
        except ValueError, TypeError, LookupError:
            raise StreamPCAError(f'{name}["{key}"] must be {expected}, not {given!r}.') from None
    characters = [parsed[key] for key in ("delimiter", "decimal", "quotechar") if key in parsed]
    if len(set(characters)) < len(characters):
        raise StreamPCAError(
            f"{name}={dict(value)!r} uses one character twice. The delimiter, decimal and "
            "quotechar must differ."
        )
    return CsvOptions(**parsed)
