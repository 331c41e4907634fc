"""Matplotlib plots. Each draws on ``ax``, or on a new figure, and returns the axes."""

# String annotations keep `inspect.signature` working without importing Matplotlib.
from __future__ import annotations

import math
from numbers import Integral
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from streampca.api.model import PCAModel
from streampca.decomposition.display import find_largest_indices
from streampca.decomposition.serialization import Savable, get_model, get_moments
from streampca.errors import StreamPCAError
from streampca.formatting import format_count
from streampca.options import ApplyKeywords, parse_options, validate_count
from streampca.report.density import compute_score_histogram
from streampca.report.drawing import (
    BLUE,
    LITERAL_TEXT,
    RED,
    draw_diverging_image,
    draw_grid,
    get_axis_coordinate,
    get_or_create_axes,
    import_plot_module,
    set_feature_ticks,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TICKS = 30
_MAX_HEATMAP_FEATURES = 512


def _validate_component(model: PCAModel, component: object) -> int:
    count = model.n_components
    if not (isinstance(component, Integral) and -count <= int(component) < count):
        raise StreamPCAError(
            f"There is no component {component!r}: the model has n_components={count}. "
            f"Pass an index from 0 to {count - 1}."
        )
    return int(component) % count


def _format_component_label(model: PCAModel, index: int) -> str:
    return f"PC{index + 1} ({model.variance_ratio[index]:.1%})"


def plot_scree(model: PCAModel, *, ax: Axes | None = None) -> Axes:
    """Plot the explained variance ratio of each component, and the cumulative ratio.

    Parameters
    ----------
    model : PCAModel
        The model to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    StreamPCAError
        If ``model`` is not a model, or the ``plot`` extra is not installed.

    Examples
    --------
    >>> import streampca as sp
    >>> from matplotlib.figure import Figure
    >>> sp.plot_scree(sp.pca([[0, 1], [2, 0], [4, 4]]), ax=Figure().subplots()).get_xlabel()
    'component'
    """
    percentages, ax = 100 * get_model(model).variance_ratio, get_or_create_axes(ax)
    numbers, is_bar_chart = np.arange(1, len(percentages) + 1), len(percentages) <= 50
    if is_bar_chart:
        ax.bar(numbers, percentages, color=BLUE, label="individual")
    else:
        ax.plot(numbers, percentages, color=BLUE, label="individual")
        # On a linear axis, the leading components would occupy only a few pixels.
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.plot(
        numbers,
        percentages.cumsum(),
        color=RED,
        marker="o" * is_bar_chart,
        ms=4,
        label="cumulative",
    )
    if is_bar_chart:
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="component", ylabel="explained variance (%)", ylim=(0, None))
    ax.legend(frameon=False, loc="center right")
    return ax


def plot_loadings(
    model: PCAModel, component: int = 0, *, most: int = 20, ax: Axes | None = None
) -> Axes:
    """Plot the loadings of one component.

    Features on a grid are drawn as an image or a map, more than ``most`` unnamed features as a
    line, and other features as a bar chart.

    Parameters
    ----------
    model : PCAModel
        The model to plot.
    component : int, default 0
        The zero-based index of the component.
    most : int, default 20
        The maximum number of bars. The loadings of largest magnitude are shown.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    StreamPCAError
        If ``model`` is not a model, ``component`` or ``most`` is out of range, or the ``plot``
        extra is not installed.

    Examples
    --------
    >>> import streampca as sp
    >>> from matplotlib.figure import Figure
    >>> sp.plot_loadings(sp.pca([[0, 0], [3, 4]]), ax=Figure().subplots()).get_title()
    'PC1 (100.0%)'
    """
    index, most = _validate_component(get_model(model), component), validate_count("most", most)
    loadings, features, ax = model.components[index], model.state.features, get_or_create_axes(ax)
    ax.set_title(_format_component_label(model, index))
    source_loadings = np.full(features.source_column_count, np.nan)
    source_loadings[list(features.positions or ()) or slice(None)] = loadings
    if features.grid and sum(size > 1 for size in features.grid.shape) > 1:
        draw_grid(ax, features.grid, source_loadings)
    elif features.names or features.count <= most:
        columns = find_largest_indices(loadings, most)
        columns = np.sort(columns) if features.count <= most else columns
        colors = np.where(loadings[columns] < 0, BLUE, RED).tolist()
        ax.barh(range(len(columns)), loadings[columns], color=colors)
        set_feature_ticks(ax.yaxis, features, columns, fontsize="small")
        ax.axvline(0, color="black", linewidth=0.6)
        suffix = f": the {most} largest of {features.count:,}" * (features.count > most)
        ax.set(xlabel=f"loading{suffix}", ylim=(len(columns) - 0.5, -0.5))
    else:
        x, x_label = np.arange(len(source_loadings)), "column"
        if features.grid:
            x, x_label = get_axis_coordinate(features.grid, int(np.argmax(features.grid.shape)))
        has_loading = ~np.isnan(source_loadings)
        ax.plot(x[has_loading], source_loadings[has_loading], color=BLUE, linewidth=0.8)
        ax.set_xlabel(x_label, **LITERAL_TEXT)
        ax.set_ylabel("loading")
    return ax


def plot_correlation(state: Savable, *, ax: Axes | None = None) -> Axes:
    """Plot the correlation matrix as a heat map, in gray for a constant or masked column.

    With more than 512 features, an evenly spaced subset is shown.

    Parameters
    ----------
    state : Moments, Accumulator or PCAModel
        The state whose correlation matrix is plotted.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    StreamPCAError
        If ``state`` has no rows or comes from a wide-data solver, or the ``plot`` extra is not
        installed.

    Examples
    --------
    >>> import streampca as sp
    >>> from matplotlib.figure import Figure
    >>> ax = sp.plot_correlation(sp.accumulate([[0, 1], [2, 0]]), ax=Figure().subplots())
    >>> ax.images[0].get_array().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    moments = get_moments(state)
    feature_count = moments.n_features
    step = math.ceil(feature_count / _MAX_HEATMAP_FEATURES)
    matrix = (moments.select(slice(None, None, step)) if step > 1 else moments).correlation()
    ax, edges = get_or_create_axes(ax), (-step / 2, (len(matrix) - 0.5) * step)
    image = draw_diverging_image(ax, matrix, 1.0, extent=(*edges, *edges[::-1]))
    ax.figure.colorbar(image, ax=ax, label="correlation")
    if feature_count <= _MAX_TICKS:
        style = {"fontsize": "small" if feature_count <= 20 else "x-small"}
        rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        set_feature_ticks(ax.yaxis, moments.features, np.arange(feature_count), **style)
        set_feature_ticks(ax.xaxis, moments.features, np.arange(feature_count), **style, **rotation)
    else:
        ax.set(xlabel="feature" + f" (one in {step} is shown)" * (step > 1), ylabel="feature")
    for (row, column), value in np.ndenumerate(matrix) if feature_count <= 8 else ():
        if not np.isnan(value):
            color = "white" if abs(value) > 0.6 else "black"
            ax.text(column, row, f"{value:.2f}", ha="center", va="center", color=color, size=8)
    return ax


def plot_scores(
    model: PCAModel,
    source: Any,
    components: tuple[int, int] = (0, 1),
    *,
    bins: int | None = None,
    ax: Axes | None = None,
    **options: Unpack[ApplyKeywords],
) -> Axes:
    """Plot a histogram of the scores on two components, computed in one pass in bounded memory.

    Rows beyond five standard deviations are not drawn. The title gives their count.

    Parameters
    ----------
    model : PCAModel
        The model that computes the scores.
    source : source
        The rows, in any form that `PCAModel.transform` accepts.
    components : tuple of int, default (0, 1)
        The zero-based indices of the components on the x and y axes.
    bins : int, optional
        The number of bins per axis. The default grows with the row count, from 60 to 240.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.
    **options
        The options for reading ``source``, as in `PCAModel.transform`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Raises
    ------
    StreamPCAError
        If ``components`` is not a pair of valid indices, ``bins`` is not a positive integer,
        ``source`` does not match the model, or the ``plot`` extra is not installed.

    Examples
    --------
    >>> import streampca as sp
    >>> from matplotlib.figure import Figure
    >>> rows = [[0, 1], [2, 0], [4, 4]]
    >>> sp.plot_scores(sp.pca(rows), rows, ax=Figure().subplots()).get_title()
    '3 rows'
    """
    if np.shape(components) != (2,):
        raise StreamPCAError(f"components must be a pair, such as (0, 1), not {components!r}.")
    indices = [_validate_component(get_model(model), component) for component in components]
    bins = bins if bins is None else validate_count("bins", bins)
    colors = import_plot_module("matplotlib.colors")
    counts, (x_limit, y_limit), out_of_range_count = compute_score_histogram(
        model, source, indices, bins, parse_options(options, ApplyKeywords)
    )
    ax = get_or_create_axes(ax)
    image = ax.imshow(
        np.ma.masked_equal(counts, 0),
        norm=colors.LogNorm(1, max(counts.max(), 10)),
        extent=(-x_limit, x_limit, -y_limit, y_limit),
        origin="lower",
        aspect="auto",
        interpolation="none",
        cmap="viridis",
    )
    ax.figure.colorbar(image, ax=ax, label="rows per bin")
    for axis, limit, set_limits in (0, x_limit, ax.set_xlim), (1, y_limit, ax.set_ylim):
        if len(nonempty_bins := np.flatnonzero(counts.any(axis=axis))):
            set_limits(*(limit * (2 * (nonempty_bins[[0, -1]] + [-2, 3]) / len(counts) - 1)))
    title = format_count(int(counts.sum()) + out_of_range_count, "row")
    title += f", {out_of_range_count:,} out of range" * (out_of_range_count > 0)
    x_label, y_label = (_format_component_label(model, index) for index in indices)
    ax.set(title=title, xlabel=x_label, ylabel=y_label)
    return ax
