"""The text summary of a model, shared by the terminal, notebooks and the HTML report."""

import numpy as np

from streampca.array_types import FloatArray, IndexArray
from streampca.decomposition.model import Decomposition
from streampca.formatting import format_count, format_html_table
from streampca.stats.display import (
    Properties,
    describe_moments,
    format_feature_name,
    format_headline,
    format_notebook_html,
)

COMPONENT_TABLE_HEADER = (
    "component",
    "variance",
    "std. dev.",
    "ratio",
    "cumulative",
    "leading features",
)
MAX_DISPLAYED_COMPONENTS = 20


def find_largest_indices(values: FloatArray, max_count: int) -> IndexArray:
    """Return the indices of the largest magnitudes in descending order, excluding NaN."""
    order = np.argsort(-np.abs(values), kind="stable")[:max_count]
    return order[~np.isnan(values[order])]


def find_leading_features(model: Decomposition, component: int) -> IndexArray:
    """Return the indices of up to three of the largest loadings.

    A component with zero variance has an arbitrary direction, so none are returned for it.
    """
    loadings = model.components[component]
    indices = find_largest_indices(loadings, 3 if model.variances[component] else 0)
    threshold = 0.1 * np.nanmax(np.abs(loadings))
    return indices[: np.count_nonzero(np.abs(loadings[indices]) >= threshold)]


def describe_model(model: Decomposition) -> Properties:
    pca_options, weights = model.pca_options, model.pca_options.feature_weights
    steps = ["standardized"] * pca_options.standardize + ["not centered"] * (not pca_options.center)
    if weights is not None:
        steps.append("weighted by √cos(latitude)" if isinstance(weights, str) else "weighted")
    solver = f"{model.solver}, {model.passes:,} pass{'es' * (model.passes != 1)}"
    if model.residuals is not None:
        solver += f", largest residual {model.residuals.max():.1e}"
    properties = [("Columns", ", ".join(steps)), ("Scores", "whitened" * pca_options.whiten)]
    return [
        *describe_moments(model.state),
        *((label, text) for label, text in properties if text),
        ("Solver", solver),
    ]


def format_component_rows(model: Decomposition) -> list[tuple[str, ...]]:
    """Format one table row per leading component, with the columns of `COMPONENT_TABLE_HEADER`."""
    ratios, features = model.variance_ratio, model.state.features
    return [
        (
            str(index + 1),
            f"{variance:.8g}",
            f"{variance**0.5:.8g}",
            f"{ratios[index]:.2%}",
            f"{ratios[: index + 1].sum():.2%}",
            ", ".join(
                f"{format_feature_name(features, column, 24)} "
                f"{model.components[index, column]:+.2g}"
                for column in find_leading_features(model, index).tolist()
            ),
        )
        for index, variance in enumerate(model.variances[:MAX_DISPLAYED_COMPONENTS].tolist())
    ]


def format_table_notes(model: Decomposition, ddof_option: str = "ddof=1") -> list[str]:
    """Format the footnotes of the component table."""
    notes = []
    if (omitted_count := model.n_components - MAX_DISPLAYED_COMPONENTS) > 0:
        notes.append(
            f"{format_count(omitted_count, 'more component')} not shown. "
            f"The cumulative ratio of all components is {model.variance_ratio.sum():.2%}."
        )
    if not model.total_variance:
        notes.append("The data is constant.")
    total_weight = "N" if model.state.weight == model.count else "the total weight"
    divisor = total_weight if model.ddof == 0 else f"{total_weight} - {model.ddof:g}"
    hint = ", which matches" if model.ddof == 1 else f"; {ddof_option} matches"
    note = f"Variances divide by {divisor} (ddof {model.ddof:g}){hint} R's prcomp and scikit-learn."
    return [*notes, note]


def format_model_html(model: Decomposition) -> str:
    table = format_html_table(format_component_rows(model), COMPONENT_TABLE_HEADER)
    table += f"<p>{' '.join(format_table_notes(model))}</p>"
    return format_notebook_html(
        f"PCAModel: {format_headline(model.state)}", describe_model(model), table
    )
