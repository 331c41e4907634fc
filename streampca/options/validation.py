"""The validators of option values. Each takes the option's name, for its error message."""

import math
from numbers import Integral, Real
from typing import Any

from streampca.errors import StreamPCAError


def validate_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise StreamPCAError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def validate_number(name: str, value: object, *, allow_zero: bool = True) -> float:
    if isinstance(value, Real) and 0 <= float(value) < math.inf and (allow_zero or value):
        return float(value)
    sign = "non-negative" if allow_zero else "positive"
    raise StreamPCAError(f"{name} must be a finite {sign} number, not {value!r}.")


def parse_bool(name: str, value: object) -> bool:
    import numpy as np

    if not isinstance(value, bool | np.bool_):
        raise StreamPCAError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def parse_part(name: str, value: object) -> tuple[int, int]:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise StreamPCAError(f"{name} must be a pair (index, part_count), not {value!r}.")
    index, count = validate_count(f"{name}[0]", value[0], 0), validate_count(f"{name}[1]", value[1])
    if index >= count:
        raise StreamPCAError(f"There is no part {index}/{count}. Use an index of 0 to {count - 1}.")
    return index, count


def parse_dimensions(name: str, value: object) -> tuple[str | int, ...]:
    dims: Any = value if isinstance(value, list | tuple) else [value]
    if not dims or not all(isinstance(dim, str | Integral) for dim in dims):
        raise StreamPCAError(f"{name} must be dimension names or indices, not {value!r}.")
    return tuple(dim if isinstance(dim, str) else int(dim) for dim in dims)


def parse_component_count(name: str, value: object) -> int | float | str:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    if isinstance(value, str) and value == "mle":
        return value
    raise StreamPCAError(
        f'{name} must be a positive integer, a fraction in (0, 1), "mle" or None, not {value!r}.'
    )


def parse_ddof(name: str, value: object) -> float:
    ddof = validate_number(name, value)
    return int(ddof) if ddof.is_integer() else ddof
