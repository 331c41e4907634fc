"""The commands that turn a saved state into other files: export and report."""

from typing import TYPE_CHECKING, Any

import click

from streampca.cli.commands import main, overwrite_flag
from streampca.cli.parsing import (
    RUNNING_OPTIONS,
    add_flags,
)

if TYPE_CHECKING:
    from streampca.api.model import PCAModel

_RESULT_NAMES = "mean covariance correlation scatter precision components variances projection"


def load_model(path: str, storage_options: Any) -> PCAModel:
    from streampca.api import functions as api
    from streampca.decomposition.serialization import get_model
    from streampca.filesystem.location import strip_credentials

    state = api.load(path, storage_options=storage_options)
    model: PCAModel = get_model(state, strip_credentials(path))
    return model


def _check_output(output: str, state: str, storage_options: Any) -> str:
    """Raise if ``output`` would overwrite ``state``, and return its label."""
    from streampca.filesystem.location import Location
    from streampca.sources.output_guard import check_not_input

    location = Location.parse(output, storage_options)
    check_not_input(location, [Location.parse(state, storage_options).canonical_name])
    return location.label


def _parse_shrinkage(text: str) -> float | str:
    return text if text == "oas" else float(text)


@main.command()
@click.argument("state", metavar="STATE")
@click.argument(
    "what", metavar="[WHAT]", type=click.Choice(_RESULT_NAMES.split()), default="components"
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    required=True,
    help="A .csv, .parquet or .npy path; .npz for a projection; .nc for a whole model.",
)
@click.option("--ddof", type=float, help="For covariance and precision. Default: the model's.")
@click.option(
    "--shrinkage", type=_parse_shrinkage, metavar="oas|0..1", help="For covariance and precision."
)
@add_flags("storage_options")
@overwrite_flag
def export(state: str, what: str, output: str, storage_options: Any, **options: Any) -> None:
    """Write a result for other programs, with feature names.

    WHAT is components (the default), variances, mean, covariance, correlation, scatter, precision,
    or projection: a center and a matrix such that (x - center) @ matrix gives the scores.
    """
    from streampca.api import functions as api
    from streampca.decomposition.serialization import get_state
    from streampca.report import exporting

    label = _check_output(output, state, storage_options)
    value = api.load(state, storage_options=storage_options)
    exporting.export(value, what, output, storage_options=storage_options, **options)
    click.echo(f"Wrote the {'model' if label.lower().endswith('.nc') else what} to {label}")
    if what != "projection":
        return
    moments = get_state(value)
    if steps := moments.settings.preprocess:
        click.echo(f"It applies to rows preprocessed with {', '.join(steps)}.", err=True)
    if moments.masked.any() or moments.settings.missing == "mean":
        click.echo("First replace each NaN with the mean, or with 0 in a masked column.", err=True)


@main.command()
@click.argument("model", metavar="MODEL")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option("-o", "--output", metavar="FILE", required=True, help="The page to write, as .html.")
@click.option("--title", default="Principal components", help="The page heading.")
@add_flags("columns", *RUNNING_OPTIONS)
@overwrite_flag
def report(model: str, sources: tuple[str, ...], output: str, **options: Any) -> None:
    """Write one self-contained HTML page of plots. With a SOURCE it shows the scores too."""
    from streampca.report.page import write_report

    label = _check_output(output, model, options["storage_options"])
    fitted_model = load_model(model, options["storage_options"])
    write_report(fitted_model, output, list(sources) or None, **options)
    click.echo(f"Wrote {label}")
