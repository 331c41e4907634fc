"""The commands that detect outliers and drift: score and compare."""

import sys
from contextlib import closing
from typing import Any

import click

from streampca.cli.commands import main
from streampca.cli.error_handling import OUTLIERS_EXIT_CODE, format_cli_message
from streampca.cli.export_commands import load_model
from streampca.cli.parsing import (
    RUNNING_OPTIONS,
    add_flags,
    json_flag,
    sources_argument,
)
from streampca.options import parse_options


@main.command()
@click.argument("model", metavar="MODEL")
@sources_argument
@click.option("--since", metavar="CURSOR", help="Score only the rows that this cursor file lacks.")
@click.option(
    "--alpha",
    type=float,
    help="The false positive rate per row. Default: 0.01 divided by the number of rows.",
)
@click.option(
    "--top", type=click.IntRange(1), metavar="N", help="List only the N most severe outliers."
)
@add_flags("columns", *RUNNING_OPTIONS)
@json_flag
def score(
    model: str,
    sources: tuple[str, ...],
    since: str | None,
    alpha: float | None,
    top: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """List the outliers under MODEL, and the features that contribute most.

    Exits with 3 if there are any. MODEL is never changed.
    """
    from streampca.api.outliers import score_source
    from streampca.cli.monitoring_output import OutlierPrinter

    fitted_model, given = load_model(model, options["storage_options"]), parse_options(options)
    with (
        closing(OutlierPrinter(fitted_model, top, as_json)) as printer,
        score_source(fitted_model, list(sources), since, alpha, given, printer.add) as report,
    ):
        printer.print_report(report)
    for note in report.left:
        click.echo(format_cli_message(f"Deferred to the next run: {note}"), err=True)
    if report.n_odd:
        sys.exit(OUTLIERS_EXIT_CODE)


@main.command()
@click.argument("first", metavar="MODEL")
@click.argument("second", metavar="OTHER")
@click.option("-k", "--n-components", type=int, help="Compare only the leading components.")
@add_flags("storage_options")
@json_flag
def compare(
    first: str, second: str, n_components: int | None, storage_options: Any, as_json: bool
) -> None:
    """Report the drift of the components and the mean from MODEL to OTHER."""
    from streampca.api import functions as api
    from streampca.api.model import PCAModel
    from streampca.cli.monitoring_output import format_comparison_json, format_comparison_text
    from streampca.decomposition.serialization import get_pca_options

    states = [api.load(path, storage_options=storage_options) for path in (first, second)]
    # A state without components is solved with the options of the other state, if that has any.
    saved = [each for each in map(get_pca_options, states) if each]
    solving_options = vars(saved[0]) if saved else {}
    solving_options = solving_options | ({"n_components": n_components} if n_components else {})
    model, other = (
        state if isinstance(state, PCAModel) else api.pca(state, **solving_options)
        for state in states
    )
    format_comparison = format_comparison_json if as_json else format_comparison_text
    click.echo(format_comparison(model, other, model.compare(other, n_components)))
