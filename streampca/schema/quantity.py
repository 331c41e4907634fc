"""What the values of an array measure, on which all the rows of a state must agree."""

import re
from dataclasses import dataclass
from functools import lru_cache

from streampca.errors import StreamPCAError


@dataclass(frozen=True, slots=True)
class Quantity:
    """A field that is None is unknown, and agrees with any value."""

    variable: str | None = None
    units: str | None = None
    calendar: str | None = None

    def merge(self, other: Quantity, label: str, other_label: str) -> Quantity:
        """The fields that either one knows. Raises if they disagree."""
        if self == other:
            return self
        if self.variable and other.variable and self.variable != other.variable:
            raise StreamPCAError(
                f"{other_label} holds {other.variable!r} and {label} holds {self.variable!r}, "
                "which are different variables. Pass the data of one variable. If they are one "
                "quantity, rename one, or select it in new data for a model with "
                f"variable={other.variable!r}."
            )
        if self.units and other.units and not _are_units_equal(self.units, other.units):
            raise StreamPCAError(
                f"{other_label} has the units {other.units!r}, but {label} has {self.units!r}. "
                "Convert the values to one unit. If both name the same unit, give them the same "
                "units attribute."
            )
        if self.calendar and other.calendar and self.calendar != other.calendar:
            raise StreamPCAError(
                f"{other_label} has the calendar {other.calendar!r}, but {label} has "
                f"{self.calendar!r}. Convert one, for example with xarray's convert_calendar."
            )
        return Quantity(
            self.variable or other.variable,
            self.units or other.units,
            self.calendar or other.calendar,
        )


UNKNOWN_QUANTITY = Quantity()


@lru_cache(maxsize=64)
def _are_units_equal(first: str, second: str) -> bool:
    if first == second:
        return True
    # UDUNITS would read "degrees C" as an angle times a charge.
    spellings = [re.sub(r"(?i)^(deg[a-z]*) +(?=[a-z]+$)", r"\1_", each) for each in (first, second)]
    try:
        from cf_units import Unit
    except ImportError:  # It has no wheel for some platforms.
        return spellings[0] == spellings[1]
    try:
        return bool(Unit(spellings[0]) == Unit(spellings[1]))
    except ValueError:
        return first.casefold().split() == second.casefold().split()
