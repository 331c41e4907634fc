"""The `update` command, which can poll its sources."""

import time
from typing import Any

import click

from streampca.cli.commands import main, print_summary
from streampca.cli.error_handling import format_cli_message
from streampca.cli.parsing import (
    READING_OPTIONS,
    RUNNING_OPTIONS,
    SOLVING_OPTIONS,
    add_flags,
    json_flag,
    pop_solving_options,
    sources_argument,
)
from streampca.errors import NotFoundError, ReadError
from streampca.options import ChangePolicy, UpdateOptions, parse_options


@main.command()
@click.argument("state", metavar="STATE")
@sources_argument
@add_flags(*SOLVING_OPTIONS, "window", "half_life", "on_change", "verify")
@click.option("--watch", is_flag=True, help="Poll the sources until interrupted.")
@click.option(
    "--interval",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="The polling interval of --watch. Default: 2.",
)
@add_flags(*READING_OPTIONS, *RUNNING_OPTIONS)
@json_flag
def update(
    state: str,
    sources: tuple[str, ...],
    window: int | None,
    half_life: float | None,
    on_change: ChangePolicy | None,
    verify: bool | None,
    watch: bool,
    interval: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Add the rows that STATE does not contain yet. It is created on first use."""
    from streampca.execution.provenance.unwritten import UnwrittenRowsError
    from streampca.incremental.update import update_state

    if interval is not None and not watch:
        raise click.UsageError("--interval applies only with --watch.")
    solving_options, given = pop_solving_options(options), parse_options(options)
    changes = UpdateOptions(on_change=on_change, verify=verify)
    previous_notes: list[str] | None = None
    while True:
        try:
            value, new_row_count, notes, replaced = update_state(
                state, list(sources), solving_options, window, half_life, given, changes
            )
        except (NotFoundError, ReadError) as error:
            # An error in the first poll is probably a wrong path. A later one may be transient.
            if previous_notes is None or isinstance(error, UnwrittenRowsError):
                raise
            value, new_row_count, notes, replaced = None, 0, [str(error)], []
        for cause in replaced:
            click.echo(f"Recomputed: {cause}.", err=True)
        if value is not None and (new_row_count or replaced or previous_notes is None):
            if not as_json:
                click.echo(
                    f"Added {new_row_count:,} new rows." if new_row_count else "No new rows."
                )
            print_summary(value, as_json, new_rows=new_row_count, left=notes)
        for note in notes if notes != previous_notes else ():
            click.echo(format_cli_message(f"Deferred to the next run: {note}"), err=True)
        if not watch:
            return
        previous_notes = notes
        time.sleep(interval or 2)
