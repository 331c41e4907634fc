"""The report: one self-contained HTML page."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple, Unpack

from streampca.api.model import PCAModel
from streampca.decomposition.display import (
    COMPONENT_TABLE_HEADER,
    describe_model,
    format_component_rows,
    format_table_notes,
)
from streampca.decomposition.serialization import get_model
from streampca.execution.planning.opening import open_aligned_job
from streampca.filesystem.atomic import write_atomically
from streampca.filesystem.location import Location
from streampca.formatting import escape_unprintable
from streampca.options import ApplyKeywords, PathLike, parse_options
from streampca.report.drawing import import_plot_module
from streampca.report.exporting import load_if_path
from streampca.report.plots import (
    plot_correlation,
    plot_loadings,
    plot_scores,
    plot_scree,
)
from streampca.sources.discovery import is_in_memory, peek_source
from streampca.sources.lineage import find_lineage
from streampca.sources.output_guard import check_output
from streampca.stats.display import format_headline
from streampca.version import VERSION

_MAX_LOADING_PLOTS = 6
# SVG text uses the browser's fonts, which cover any script. The salt makes output deterministic.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "streampca", "font.size": 10}


class _RenderedPlot(NamedTuple):
    caption: str
    svg_base64: str


def write_report(
    model: PCAModel | PathLike,
    path: PathLike,
    source: Any = None,
    *,
    title: str = "Principal components",
    overwrite: bool = False,
    **options: Unpack[ApplyKeywords],
) -> None:
    """Write a self-contained HTML page with a model's summary and plots, atomically.

    Parameters
    ----------
    model : PCAModel or path
        The model, or the path of its state file.
    path : path or URL
        The output file.
    source : source, optional
        Rows for the score plot, in any form that `PCAModel.transform` accepts. By default no data
        is read and that plot is omitted.
    title : str, default "Principal components"
        The page's title and heading.
    overwrite : bool, default False
        Replace an existing file even if it is not an HTML page. An input is never replaced.
    **options
        The options for reading ``source``, as in `PCAModel.transform`.

    Raises
    ------
    StreamPCAError
        If ``model`` is not a model, ``path`` would destroy data or cannot be written, ``source``
        does not match the model, or the ``plot`` extra is not installed.

    Examples
    --------
    >>> import fsspec, streampca as sp
    >>> sp.write_report(sp.pca([[0], [2], [3]]), "memory://report.html")
    >>> "3 rows, 1 feature" in fsspec.filesystem("memory").read_text("report.html", "utf-8")
    True
    """
    read_options = parse_options(options, ApplyKeywords)
    if source is None:
        read_options.refuse_all_except(["storage_options"], "applies only if a source is given")
    environment = import_plot_module("jinja2").Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    location = Location.parse(path, read_options.storage_options)
    model = get_model(load_if_path(model, location, read_options.storage_options))
    inputs = model.state.manifest.list_locations()
    if source is not None:
        source, is_stream = peek_source(source)
        if not (is_stream or is_in_memory(source)):
            job = open_aligned_job(source, read_options, model.state, count_rows=False)
            inputs += job.list_locations()
        else:
            inputs += find_lineage(source)
    check_output(location, inputs, "report", overwrite=overwrite)
    overview = [_render_plot("Explained variance", partial(plot_scree, model))]
    notes = format_table_notes(model)
    if source is not None and model.n_components > 1:
        overview.append(_render_plot("Scores", partial(plot_scores, model, source, **options)))
    elif source is not None:
        notes.append("The score plot needs at least two components.")
    if model.moments is None:
        notes.append("A model without moments computes no correlation matrix.")
    else:
        overview.append(_render_plot("Correlation", partial(plot_correlation, model)))
    loadings = [
        _render_plot(f"Loadings of component {index + 1}", partial(plot_loadings, model, index))
        for index, variance in enumerate(model.variances[:_MAX_LOADING_PLOTS])
        if variance
    ]
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        title=escape_unprintable(title),
        headline=format_headline(model.state),
        model=model,
        properties=describe_model(model),
        header=COMPONENT_TABLE_HEADER,
        rows=format_component_rows(model),
        notes=notes,
        sections={"Overview": overview, "Loadings": loadings},
        version=VERSION,
    )
    with write_atomically(location) as file:
        file.write(page.encode())


def _render_plot(caption: str, draw: Callable[..., Any]) -> _RenderedPlot:
    buffer = io.BytesIO()
    with (
        import_plot_module("matplotlib.style").context(["default", _STYLE]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = import_plot_module("matplotlib.figure").Figure((5.2, 3.9), layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return _RenderedPlot(caption, b64encode(buffer.getvalue()).decode())
