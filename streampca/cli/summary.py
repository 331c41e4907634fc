"""The text and JSON summaries of a state."""

import json
import math
from collections.abc import Sequence
from typing import Any

from streampca.decomposition.display import (
    COMPONENT_TABLE_HEADER,
    describe_model,
    find_leading_features,
    format_component_rows,
    format_table_notes,
)
from streampca.decomposition.model import Decomposition
from streampca.decomposition.serialization import Savable, get_state
from streampca.stats.display import (
    describe_moments,
    find_constant_columns,
    format_headline,
    get_labels,
)


def format_json(value: Any) -> str:
    """Serialize ``value``, with null for NaN and infinity, which JSON cannot represent."""

    def replace_non_finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: replace_non_finite(element) for key, element in item.items()}
        if isinstance(item, list | tuple):
            return [replace_non_finite(element) for element in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(replace_non_finite(value))


def get_common_fields(value: Savable) -> dict[str, Any]:
    """Return the fields that the JSON of every command has."""
    moments, model = get_state(value), value if isinstance(value, Decomposition) else None
    return {
        "count": moments.count,
        "n_features": moments.n_features,
        "feature_names": moments.feature_names,
        "ddof": model.ddof if model else 0,
        "variances": model.variances.tolist() if model else [],
        "variance_ratio": model.variance_ratio.tolist() if model else [],
    }


def format_summary_json(value: Savable, **extra_fields: Any) -> str:
    moments = get_state(value)
    model, features = value if isinstance(value, Decomposition) else None, moments.features
    fields = {
        "kind": "model" if model else type(value).__name__.lower(),
        **get_common_fields(value),
        "weight": moments.weight,
        "dropped": moments.dropped,
        "left_out": features.left_out,
        "masked": get_labels(features, moments.masked),
        "constant": get_labels(features, find_constant_columns(moments)),
        "mean": moments.mean.tolist() if moments.weight else None,
        "missing": moments.settings.missing,
        "preprocess": moments.settings.preprocess,
        "precision": moments.settings.precision,
        "window": moments.settings.window,
        "half_life": moments.settings.half_life,
        "sources": [
            {"location": entry.location, "rows": entry.processed_rows.count}
            for entry in moments.manifest
        ],
        "gaps": moments.manifest.describe_unread_rows(),
    }
    if model:
        fields |= {
            "n_components": model.n_components,
            "standardize": model.pca_options.standardize,
            "whiten": model.pca_options.whiten,
            "center": model.pca_options.center,
            "solver": model.solver,
            "passes": model.passes,
            "residuals": None if model.residuals is None else model.residuals.tolist(),
            "find_leading_features": [
                [
                    features.get_label(column)
                    for column in find_leading_features(model, index).tolist()
                ]
                for index in range(model.n_components)
            ],
        }
    return format_json(fields | extra_fields)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line per row, with every column but the last right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.rjust, row[:-1], widths[:-1], strict=True), row[-1]]).rstrip()
        for row in rows
    ]


def format_summary_text(value: Savable) -> str:
    moments = get_state(value)
    if isinstance(value, Decomposition):
        fields, table = (
            describe_model(value),
            format_table([COMPONENT_TABLE_HEADER, *format_component_rows(value)]),
        )
        footer = ["", *table, "", *format_table_notes(value, "--ddof 1")]
    else:
        fields = describe_moments(moments)
        footer = ["Moments only. 'streampca fit' on this state gives its components."]
    return "\n".join(
        [format_headline(moments), *(f"{label}: {text}" for label, text in fields), *footer]
    )
