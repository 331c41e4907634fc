"""The declaration of every option: its type, default, validation, help text and persistence.

Flags, docstrings and validation derive from `DECLARATIONS`. tests/options/ holds the
static copies equal to it: keyword types, signatures, state file fields and docs/reference.md.
The command line imports this module at startup, so NumPy and Dask are imported only on use.
"""

# ruff: noqa: RUF009  (`_declare` returns a `dataclasses.field`.)

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, get_args, get_origin

from streampca.errors import StreamPCAError
from streampca.options.csv import CsvOptions, parse_csv_options
from streampca.options.validation import (
    parse_bool,
    parse_component_count,
    parse_ddof,
    parse_dimensions,
    parse_part,
)
from streampca.options.validation import validate_count as validate_count
from streampca.options.validation import validate_number as validate_number

Precision = Literal["double", "single"]
AbsentPolicy = Literal["error", "fill", "skip"]
MissingPolicy = Literal["error", "drop", "drop_columns", "mean"]
ChangePolicy = Literal["error", "replace", "keep"]
PathLike = str | os.PathLike[str]

DEFAULT_CHECKPOINT_SECONDS = 60.0


def _parse_byte_size(name: str, value: Any) -> int:
    from dask.utils import parse_bytes

    try:
        if any(map(str.isdigit, str(value))) and (byte_count := parse_bytes(value)) > 0:
            return byte_count
    except ValueError, AttributeError, OverflowError:
        pass
    raise StreamPCAError(f'{name} must be a positive size such as "500MB", not {value!r}.')


class Declaration(NamedTuple):
    """One option. An option without ``parse`` or ``choices`` is validated against the data."""

    help: str
    default: Any = None
    # What a default of None means, unless it means that there is no value.
    default_text: str = ""
    parse: Callable[[str, Any], Any] | None = None
    # Whether a state file stores the value.
    is_saved: bool = False
    # Whether it controls only the resources of a computation, and not its input or its result.
    is_resource: bool = False
    # These three are filled in from the dataclass field.
    name: str = ""
    annotation: Any = Any
    choices: tuple[str, ...] = ()

    def validate(self, value: Any) -> Any:
        """Return ``value`` in canonical form, or raise `StreamPCAError`."""
        if value is None and self.default is None:
            return None
        if self.choices and value not in self.choices:
            choices = " or ".join(f'"{choice}"' for choice in self.choices)
            raise StreamPCAError(f"{self.name} must be {choices}, not {value!r}.")
        return self.parse(self.name, value) if self.parse else value


def _declare(help: str, default: Any = None, **details: Any) -> Any:
    """Declare a field that is None until it is given, so that a saved value can apply instead."""
    return field(default=None, metadata={Declaration: Declaration(help, default, **details)})


def _declare_saved(help: str, default: Any = None, **details: Any) -> Any:
    """Declare a field of a saved dataclass, which holds its default."""
    declaration = Declaration(help, default, is_saved=True, **details)
    return field(default=default, metadata={Declaration: declaration})


# Only their subclasses are instantiated. Generating methods for the groups would slow down --help.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class RunningOptions:
    """The options of every pass over a source."""

    variable: str | None = _declare(
        "The array to read from a Zarr group or an HDF5, NetCDF or AnnData file.",
        default_text="the only candidate",
        is_saved=True,
    )
    sample_dims: Any = _declare(
        "The dimensions that index samples.",
        default_text="the first",
        parse=parse_dimensions,
        is_saved=True,
    )
    csv_options: CsvOptions | None = _declare(
        "The layout of CSV files: delimiter, decimal, quotechar, header, skip_rows, encoding and "
        "null_values.",
        default_text="detected",
        parse=parse_csv_options,
        is_saved=True,
    )
    rows: Any = _declare("The rows to read, across all sources.", default_text="all")
    missing: MissingPolicy | None = _declare(
        "Reject a NaN, drop its row, mask its column, or impute the mean.", "error", is_saved=True
    )
    absent: AbsentPolicy | None = _declare(
        "Reject chunks that are not stored, read them as the fill value, or skip their rows.",
        "error",
        is_saved=True,
    )
    workers: int | None = _declare(
        "The maximum number of worker threads.",
        default_text="the usable cores",
        parse=validate_count,
        is_resource=True,
    )
    memory: int | None = _declare(
        "The memory budget, in bytes or as a size such as 2GB.",
        default_text="a quarter of usable memory",
        parse=_parse_byte_size,
        is_resource=True,
    )
    client: Any = _declare(
        "The Dask cluster to run on.", default_text="the default client, if any", is_resource=True
    )
    device: Any = _declare(
        "The compute device: cpu, cuda or cuda:N.",
        default_text="the data's device",
        is_resource=True,
    )
    checkpoint: PathLike | None = _declare("The file to save progress to, and to resume from.")
    checkpoint_every: float | None = _declare(
        "The seconds between checkpoints.", DEFAULT_CHECKPOINT_SECONDS, parse=validate_number
    )
    storage_options: Mapping[str, Any] | None = _declare(
        "Passed to fsspec for every URL.", is_resource=True
    )
    progress: bool | None = _declare(
        "Show a progress bar.",
        default_text="on for long runs in a terminal or notebook",
        parse=parse_bool,
        is_resource=True,
    )


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class ReadingOptions:
    """The options that define the input of a fit."""

    columns: Any = _declare("The columns to include.", default_text="all numeric")
    exclude: Any = _declare("The columns to exclude.")
    part: tuple[int, int] | None = _declare(
        "Read only part I of N parts of the rows, numbered from 0.",
        default_text="all",
        parse=parse_part,
    )
    weights: Any = _declare("Row weights: a column name or a 1-D source.")
    preprocess: Any = _declare(
        "Row-wise steps, applied in order: normalize_total, log1p, l2.", is_saved=True
    )
    precision: Precision | None = _declare(
        "The floating-point precision of the block products.", "double", is_saved=True
    )
    allow_duplicate_times: bool | None = _declare(
        "Concatenate sources that repeat time steps, such as ensemble members.",
        False,
        parse=parse_bool,
        is_saved=True,
    )


@dataclass(frozen=True, kw_only=True)
class Options(RunningOptions, ReadingOptions):
    """The parsed keyword options of one call. None means that an option was not given."""

    keep: Any = _declare("The input columns to copy to a Parquet or CSV output.")

    def get_given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def refuse_all_except(self, names: Iterable[str], reason: str) -> None:
        """Raise for a given option that is not in ``names``, rather than ignore it."""
        for name in sorted(self.get_given().keys() - names):
            raise StreamPCAError(f"{name} {reason}. Omit it.")


@dataclass(frozen=True, init=False, repr=False, eq=False)
class SolvingOptions:
    """The fields of `PCAOptions`. Their names are keys in state files."""

    n_components: int | float | str | None = _declare_saved(
        "The number of components, the fraction of the variance that they must exceed, or mle.",
        default_text="min(N, p)",
        parse=parse_component_count,
    )
    standardize: bool = _declare_saved(
        "Divide each column by its standard deviation.", False, parse=parse_bool
    )
    whiten: bool = _declare_saved("Scale the scores to variance 1.", False, parse=parse_bool)
    center: bool = _declare_saved("Subtract the mean.", True, parse=parse_bool)
    ddof: float = _declare_saved("Divide by the total weight minus this.", 0, parse=parse_ddof)
    feature_weights: Any = _declare_saved(
        "Factors for the columns, applied after any standardization. coslat is sqrt(cos(latitude))."
    )


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class WindowOptions:
    """The fields of `Settings` that discount old rows. Their names are keys in state files."""

    window: int | None = _declare_saved("Use only this many latest rows.", parse=validate_count)
    half_life: float | None = _declare_saved(
        "Halve a row's weight whenever this many later rows have arrived.",
        parse=partial(validate_number, allow_zero=False),
    )


@dataclass(frozen=True, kw_only=True)
class UpdateOptions:
    """The options that decide how an update treats sources that it has read before."""

    on_change: ChangePolicy | None = _declare(
        "Refuse a removed or modified source, replace its rows, or keep those of removed files.",
        "error",
        is_saved=True,
    )
    verify: bool | None = _declare(
        "Read all earlier rows again, instead of trusting version tokens.", False, parse=parse_bool
    )

    def __post_init__(self) -> None:
        validate_fields(self, [name for name, value in vars(self).items() if value is not None])


def get_declarations(*classes: Any) -> dict[str, Declaration]:
    """Return the options that are fields of ``classes``, in order of declaration."""
    declarations = {}
    for option in (option for cls in classes for option in fields(cls)):
        literals = [member for member in get_args(option.type) if get_origin(member) is Literal]
        choices = get_args(literals[0]) if literals else ()
        declarations[option.name] = option.metadata[Declaration]._replace(
            name=option.name, annotation=option.type, choices=choices
        )
    return declarations


DECLARATIONS = get_declarations(Options, SolvingOptions, WindowOptions, UpdateOptions) | {
    # Not a field, because it is consumed by the call: a model records the solver that ran.
    "solver": Declaration(
        "scatter forms the p x p matrix, which alone can be updated and merged; gram forms the "
        "N x N matrix; krylov makes one pass per iteration. auto is scatter up to 4,096 features, "
        "and otherwise the cheapest that fits in memory.",
        "auto",
        name="solver",
        annotation=str,
        choices=("auto", "scatter", "gram", "krylov"),
    )
}
RESOURCE_OPTIONS = tuple(name for name, option in DECLARATIONS.items() if option.is_resource)


def validate_fields(instance: object, names: Iterable[str]) -> None:
    """Validate the options ``names`` of a frozen dataclass, and store their canonical values."""
    for name in names:
        object.__setattr__(instance, name, DECLARATIONS[name].validate(getattr(instance, name)))


class RunKeywords(TypedDict, total=False):
    """`RunningOptions` for type checkers. None selects the default."""

    variable: str | None
    sample_dims: Any
    csv_options: Mapping[str, Any] | None
    rows: Any
    missing: MissingPolicy | None
    absent: AbsentPolicy | None
    workers: int | None
    memory: int | str | None
    client: Any
    device: Any
    checkpoint: PathLike | None
    checkpoint_every: float | None
    storage_options: Mapping[str, Any] | None
    progress: bool | None


class ApplyKeywords(RunKeywords, total=False):
    """The keywords of every function that applies a model to a source."""

    columns: Any


class TransformKeywords(ApplyKeywords, total=False):
    keep: Any


class FitKeywords(RunKeywords, total=False):
    """The keywords of ``accumulate``, ``pca`` and ``update``, which add `ReadingOptions`."""

    columns: Any
    exclude: Any
    part: tuple[int, int] | None
    weights: Any
    preprocess: Any
    precision: Precision | None
    allow_duplicate_times: bool | None


def parse_options(keywords: Mapping[str, Any], keyword_type: Any = FitKeywords) -> Options:
    """Validate the keywords of a call, before any source is opened."""
    for name in keywords.keys() - keyword_type.__optional_keys__:
        from difflib import get_close_matches

        matches = get_close_matches(name, keyword_type.__optional_keys__, 1)
        suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
        raise TypeError(f"Unknown option {name!r}.{suggestion}")
    given = ((name, value) for name, value in keywords.items() if value is not None)
    options = Options(**{name: DECLARATIONS[name].validate(value) for name, value in given})
    if options.checkpoint_every is not None and options.checkpoint is None:
        raise StreamPCAError("checkpoint_every applies only with checkpoint=PATH. Omit it.")
    return options
