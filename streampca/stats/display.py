"""The description of a state that the terminal, notebooks and the report share."""

import numpy as np

from streampca.array_types import BoolArray
from streampca.errors import StreamPCAError
from streampca.formatting import escape_unprintable, format_count, format_html_table, format_list
from streampca.schema.features import Features
from streampca.stats.base_moments import BaseMoments

type Properties = list[tuple[str, str]]
_MAX_NAMES, _MAX_TABLE_ROWS = 12, 10


def format_feature_name(features: Features, index: int, max_length: int | None = 40) -> str:
    """Return the feature's name, or its index after a ``#`` that distinguishes it from a value."""
    label = features.get_label(index)
    return f"#{label}" if features.names is None else escape_unprintable(label, max_length)


def get_labels(features: Features, selected: BoolArray) -> list[str]:
    return [features.get_label(index) for index in np.flatnonzero(selected).tolist()]


def find_constant_columns(moments: BaseMoments) -> BoolArray:
    constant: BoolArray = (
        (moments.scatter_state.diagonal == 0) & ~moments.masked & (moments.weight > 0)
    )
    return constant & ~moments.find_underflowed_columns()


def format_headline(moments: BaseMoments) -> str:
    weight = "" if moments.weight == moments.count else f", total weight {moments.weight:.10g}"
    rows, features = format_count(moments.count, "row"), format_count(moments.n_features, "feature")
    return f"{rows}, {features}{weight}"


def describe_moments(moments: BaseMoments) -> Properties:
    """List what was read and what was excluded, omitting properties that do not apply."""
    features, settings, masked = moments.features, moments.settings, moments.masked

    def format_columns(selected: BoolArray) -> str:
        names = [
            format_feature_name(features, index, None)
            for index in np.flatnonzero(selected).tolist()
        ]
        max_names = _MAX_NAMES if features.names else 6
        total = f" ({len(names):,} in all)" if len(names) > max_names else ""
        return format_list(names, max_names) + total

    grid, missing_values = features.grid, moments.scatter_state.missing_values
    sizes = [f"{size:,}" for size in grid.shape] if grid else []
    if grid and grid.dims:
        sizes = [f"{size} {dim}" for size, dim in zip(sizes, grid.dims, strict=True)]
    imputed = np.isin(np.arange(features.count), missing_values.imputed if missing_values else [])
    has_labels = features.names or features.positions
    unselected_count = features.source_column_count - features.count - len(features.left_out)
    properties = {
        "From": format_list(
            [entry.location for entry in moments.manifest if entry.processed_rows], 3
        ),
        "Variable": settings.variable,
        "Grid": " × ".join(sizes),
        "Columns used": format_columns(~masked)
        if has_labels
        else features.count and f"{(~masked).sum():,}, unnamed",
        "Columns not used": format_list(features.left_out, _MAX_NAMES),
        "Left out, not selected": unselected_count > 0 and format_count(unselected_count, "column"),
        "Left out, missing values": format_columns(masked),
        "Left out": moments.dropped
        and f"{format_count(moments.dropped, 'row')}, missing or not stored",
        "Not in this state": format_list(moments.manifest.describe_unread_rows(), 3),
        "Fill values read as data": format_list(
            [entry.location for entry in moments.manifest if entry.fill_data_columns], 3
        ),
        "Imputed with the mean": format_columns(imputed),
        "Constant columns": format_columns(find_constant_columns(moments)),
        "Row weights": (settings.weights or "").removeprefix("array:").partition(":")[2],
        "Preprocessing": ", ".join(settings.preprocess),
        "Window": settings.window and f"the last {settings.window:,} rows",
        "Half-life": settings.half_life and f"{settings.half_life:g} rows",
        "Products": settings.is_single_precision and "in single precision",
    }
    return [(label, escape_unprintable(str(text))) for label, text in properties.items() if text]


def format_notebook_html(title: str, properties: Properties, table: str) -> str:
    return f"<div><b>{title}</b>{format_html_table(properties)}{table}</div>"


def format_moments_html(moments: BaseMoments) -> str:
    table = ""
    if moments.weight:
        try:
            mean, std = moments.mean, np.sqrt(moments.variance())
        except StreamPCAError as error:
            return format_notebook_html("Moments", [("error", str(error))], "")
        rows = [
            (
                format_feature_name(moments.features, index),
                f"{mean[index]:.8g}",
                f"{std[index]:.8g}",
            )
            for index in range(min(moments.n_features, _MAX_TABLE_ROWS))
        ]
        if (omitted_count := moments.n_features - _MAX_TABLE_ROWS) > 0:
            rows.append((f"and {omitted_count:,} more", "", ""))
        table = format_html_table(rows, ("feature", "mean", "std. dev. (ddof 0)"))
    return format_notebook_html(
        f"Moments: {format_headline(moments)}", describe_moments(moments), table
    )
