"""The options that determine a state's values, and are therefore saved with it."""

from dataclasses import dataclass, fields, replace
from typing import Any

from streampca.errors import StreamPCAError
from streampca.options import (
    DECLARATIONS,
    AbsentPolicy,
    ChangePolicy,
    MissingPolicy,
    Options,
    Precision,
    WindowOptions,
    validate_fields,
)
from streampca.options.csv import CsvOptions
from streampca.stats.preprocessing import parse_steps

_OPTIONAL_KEYS = ("csv_options", "allow_duplicate_times")


@dataclass(frozen=True)
class Settings(WindowOptions):
    """The saved options of a state. The field names are keys in state files and checkpoints.

    ``weights`` records the origin of the row weights: ``column:``, ``source:`` or ``array:``.
    ``mask`` excludes the columns that are missing in every row.
    """

    precision: Precision = DECLARATIONS["precision"].default
    absent: AbsentPolicy = DECLARATIONS["absent"].default
    missing: MissingPolicy = DECLARATIONS["missing"].default
    variable: str | None = None
    weights: str | None = None
    mask: bool = True
    preprocess: tuple[str, ...] = ()
    sample_dims: tuple[str | int, ...] | None = None
    on_change: ChangePolicy = DECLARATIONS["on_change"].default
    csv_options: CsvOptions | None = None
    allow_duplicate_times: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "preprocess", parse_steps(self.preprocess))
        if self.window is not None and self.half_life is not None:
            raise StreamPCAError(
                f"window={self.window!r} and half_life={self.half_life!r} are mutually exclusive. "
                "Pass only one of them."
            )
        validate_fields(self, SAVED_OPTIONS)
        if self.csv_options == CsvOptions():
            object.__setattr__(self, "csv_options", None)

    def to_json(self) -> dict[str, Any]:
        """Return the ``settings`` of a state file. Optional keys are omitted at their defaults."""
        values = vars(self) | {"csv_options": self.csv_options and self.csv_options.get_given()}
        return {
            name: value for name, value in values.items() if value or name not in _OPTIONAL_KEYS
        }

    @property
    def is_single_precision(self) -> bool:
        return self.precision == "single"

    @property
    def is_order_dependent(self) -> bool:
        return self.window is not None or self.half_life is not None

    def format_option(self, name: str) -> str:
        value = getattr(self, name)
        if name == "csv_options":
            return f"{name}={value}"
        return f'{name}="{",".join(map(str, value)) if isinstance(value, tuple) else value}"'

    def check_compatible(self, new: Settings, owner: str) -> None:
        """Raise if ``new``, the settings for later rows, would have changed the earlier result."""
        names = ["precision", "preprocess", "sample_dims", "window", "half_life", "csv_options"]
        # With missing="error" the state has no missing values, so any other policy agrees with it.
        names += ["missing"] * (self.missing != "error") + ["variable"] * bool(self.variable)
        for name in names:
            if getattr(self, name) != getattr(new, name):
                raise StreamPCAError(
                    f"{owner} was made with {self.format_option(name)}, and cannot switch to "
                    f"{new.format_option(name)}. Use the original value, or fit a new state."
                )

    def merge(self, other: Settings) -> Settings:
        """Return the settings of the sum of two states, or raise if they cannot be added."""
        for settings in self, other:
            if settings.is_order_dependent:
                name = "half_life" if settings.window is None else "window"
                raise StreamPCAError(
                    f"A state with {name}={getattr(settings, name)} cannot be merged, because it "
                    "depends on the order of its rows. Pass all the rows to one Accumulator."
                )
        names = ["precision", "missing", "preprocess"]
        # With absent="error" the state has no absent chunks, so any other policy agrees with it.
        names += ["absent"] * ("error" not in (self.absent, other.absent))
        names += ["variable"] * (None not in (self.variable, other.variable))
        for name in names:
            if getattr(self, name) != getattr(other, name):
                raise StreamPCAError(
                    f"The states disagree: one was made with {self.format_option(name)} and the "
                    f"other with {other.format_option(name)}. Fit both with the same value."
                )
        return replace(
            self,
            absent=other.absent if self.absent == "error" else self.absent,
            variable=self.variable or other.variable,
            weights=self.weights if self.weights == other.weights else "array:",
            on_change=self.on_change if self.on_change == other.on_change else "error",
            csv_options=self.csv_options or other.csv_options,
            allow_duplicate_times=self.allow_duplicate_times or other.allow_duplicate_times,
        )


SAVED_OPTIONS = tuple(
    field.name
    for field in fields(Settings)
    if field.name in DECLARATIONS and DECLARATIONS[field.name].is_saved
)


def create_settings(options: Options, base: Settings | None = None) -> Settings:
    """Return ``base``, or the default settings, updated with the saved options that were given."""
    given = {name: value for name, value in options.get_given().items() if name in SAVED_OPTIONS}
    return Settings(**given) if base is None else replace(base, **given)
