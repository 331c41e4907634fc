"""Matplotlib building blocks that the plots share: colors, tick labels and grid images."""

import math
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.array_types import Array, FloatArray, IndexArray
from streampca.errors import create_missing_extra_error
from streampca.formatting import escape_unprintable
from streampca.schema.features import Features
from streampca.schema.grid import Grid
from streampca.stats.display import format_feature_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.cm import ScalarMappable

BLUE, RED, _GRAY = "#2166ac", "#b2182b", "#bbbbbb"
# Matplotlib would otherwise parse a name such as $x$ as mathtext, or fail on it.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_PANELS = 16


def import_plot_module(name: str) -> Any:
    """Import a module of the ``plot`` extra, or raise an error that names the extra."""
    try:
        return import_module(name)
    except ImportError:
        raise create_missing_extra_error("Plotting", "plot") from None


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    axes: Axes = import_plot_module("matplotlib.pyplot").subplots(layout="constrained")[1]
    return axes


def set_feature_ticks(axis: Axis, features: Features, columns: IndexArray, **style: Any) -> None:
    names = [format_feature_name(features, column, 26) for column in columns.tolist()]
    axis.set_ticks(range(len(names)), names, **LITERAL_TEXT, **style)


def _create_diverging_style(limit: float) -> dict[str, Any]:
    colormap = import_plot_module("matplotlib").colormaps["RdBu_r"].with_extremes(bad=_GRAY)
    return {"cmap": colormap, "vmin": -limit, "vmax": limit}


def draw_diverging_image(
    ax: Axes, values: FloatArray, limit: float, **style: Any
) -> ScalarMappable:
    """Draw ``values`` on a color scale from ``-limit`` to ``limit``, with NaN in gray."""
    # Elements smaller than about two pixels must be averaged to avoid aliasing.
    interpolation = "none" if max(values.shape) <= 128 else "hanning"
    return ax.imshow(values, interpolation=interpolation, **_create_diverging_style(limit), **style)


def get_axis_coordinate(grid: Grid, axis: int) -> tuple[Array, str]:
    """Return an axis's numeric, monotonic coordinate, or else its indices, and its label."""
    dim = grid.dims[axis] if grid.dims else f"axis {axis + 1}"
    for coordinate in sorted(grid.coords, key=lambda coordinate: coordinate.name != dim):
        values = np.array(coordinate.values) if coordinate.dims == (dim,) else np.array("")
        if values.dtype.kind in "iuf" and abs(np.sign(np.diff(values)).sum()) == len(values) - 1:
            units = f" ({coordinate.units})" if coordinate.units else ""
            return values, escape_unprintable(coordinate.name + units, 40)
    return np.arange(grid.shape[axis]), escape_unprintable(dim, 40)


def draw_grid(ax: Axes, grid: Grid, values: FloatArray) -> None:
    """Draw the two longest axes as an image, with one panel per index of the other axes."""
    image_axes = sorted(sorted(range(len(grid.shape)), key=lambda axis: grid.shape[axis])[-2:])
    if grid.dims and grid.dims[image_axes[1]].lower() in ("lat", "latitude", "y"):
        image_axes.reverse()
    (y, y_label), (x, x_label) = (get_axis_coordinate(grid, axis) for axis in image_axes)
    panels = np.moveaxis(values.reshape(grid.shape), image_axes, (-2, -1)).reshape(
        -1, len(y), len(x)
    )
    limit = float(np.nanmax(np.abs(values)))
    if len(panels) > 1:
        image = draw_diverging_image(ax, _tile_panels(panels[:_MAX_PANELS]), limit)
        prefix = f"the first {_MAX_PANELS} of " * (len(panels) > _MAX_PANELS)
        label = f"{prefix}{len(panels):,} slices, each {y_label} by {x_label}"
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel(label, **LITERAL_TEXT)
    else:
        if grid.coords:
            image = ax.pcolormesh(
                x,
                y,
                panels[0],
                shading="nearest",
                rasterized=True,
                **_create_diverging_style(limit),
            )
        else:
            aspect = "equal" if max(len(y), len(x)) < 4 * min(len(y), len(x)) else "auto"
            image = draw_diverging_image(ax, panels[0], limit, aspect=aspect)
        ax.set_xlabel(x_label, **LITERAL_TEXT)
        ax.set_ylabel(y_label, **LITERAL_TEXT)
    ax.figure.colorbar(image, ax=ax, label="loading")


def _tile_panels(panels: FloatArray) -> FloatArray:
    """Arrange the panels in one nearly square image, separated by lines of NaN."""
    panel_count, height, width = panels.shape
    column_count = math.ceil(math.sqrt(panel_count))
    padding = (0, -panel_count % column_count), (0, 1), (0, 1)
    tiles = np.pad(panels, padding, constant_values=np.nan).reshape(
        -1, column_count, height + 1, width + 1
    )
    return tiles.swapaxes(1, 2).reshape(-1, column_count * (width + 1))[:-1, :-1]
