"""The commands. Each imports the library only when it runs, so that --help is fast."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import click

from streampca.cli.error_handling import CommandGroup
from streampca.cli.parsing import (
    READING_OPTIONS,
    RUNNING_OPTIONS,
    SOLVING_OPTIONS,
    add_flags,
    json_flag,
    pop_solving_options,
    sources_argument,
)
from streampca.errors import StreamPCAError
from streampca.options import DECLARATIONS, parse_options
from streampca.version import VERSION


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="streampca")
def main() -> None:
    """Exact mean, covariance and PCA of arrays larger than memory.

    A SOURCE is the path or URL of a Zarr store; of a .npy, Parquet, Arrow, CSV, HDF5, NetCDF or
    AnnData file; or of a directory or glob of these.
    """


overwrite_flag = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an existing output that this command did not write. An input is never replaced.",
)


def print_summary(value: Any, as_json: bool, **extra_fields: Any) -> None:
    from streampca.cli.summary import format_summary_json, format_summary_text

    click.echo(
        format_summary_json(value, **extra_fields) if as_json else format_summary_text(value)
    )


def _get_canonical_names(paths: Iterable[str | None], storage_options: Any) -> list[str]:
    from streampca.filesystem.location import Location

    return [Location.parse(path, storage_options).canonical_name for path in paths if path]


def _check_state_output(
    output: str | None, inputs: list[str], overwrite: bool, storage_options: Any
) -> None:
    from streampca.filesystem.location import Location
    from streampca.sources.formats import detect_file_format
    from streampca.sources.output_guard import check_not_input, check_output

    if output is None:
        return
    check_not_input(location := Location.parse(output, storage_options), inputs)
    if location.suffix == ".zarr" or detect_file_format(location.suffix, named=False):
        raise StreamPCAError(
            f"--output {location.label} has the suffix of a data format, but a state is saved as "
            ".npz. Use 'streampca transform' to write scores, or 'streampca export' for matrices."
        )
    check_output(location, (), "state", overwrite=overwrite)


@main.command()
@sources_argument
@click.option("-o", "--output", metavar="FILE", help="The .npz file to save the model to.")
@add_flags(*SOLVING_OPTIONS, "solver", "part", *READING_OPTIONS, *RUNNING_OPTIONS)
@overwrite_flag
@json_flag
def fit(
    sources: tuple[str, ...],
    output: str | None,
    solver: str | None,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Compute the principal components.

    A saved state (.npz) as SOURCE is solved again without reading any data.
    """
    from streampca.api import functions as api
    from streampca.api.fitting import fit_source, prepare_job
    from streampca.decomposition.pca_options import PCAOptions
    from streampca.decomposition.scaling import resolve_feature_weights
    from streampca.execution.planning.job import Job
    from streampca.execution.tasks.moments import accumulate_job
    from streampca.stats.settings import create_settings

    solving_options, storage_options = pop_solving_options(options), options["storage_options"]
    solver = solver or DECLARATIONS["solver"].default
    value: Any
    if any(map(api.is_state_path, sources)):
        if len(sources) > 1:
            raise StreamPCAError(
                f"fit accepts one saved state and no other SOURCE, but got {len(sources)} sources. "
                "Combine states with 'streampca merge' first."
            )
        _check_state_output(
            output, _get_canonical_names(sources, storage_options), overwrite, storage_options
        )
        value = api.pca(sources[0], **solving_options, solver=solver, **options)
    else:
        pca_options = PCAOptions(**solving_options)
        if options["part"] and output is None:
            raise StreamPCAError("--part needs -o FILE, to save this part's moments for merge.")
        if options["part"] and solver not in ("auto", "scatter"):
            raise StreamPCAError(
                f"--part saves moments, which --solver {solver} does not compute. "
                "Use --solver scatter."
            )

        def check_output(job: Job) -> None:
            inputs = job.list_locations() + _get_canonical_names(
                [options["checkpoint"]], storage_options
            )
            _check_state_output(output, inputs, overwrite, storage_options)

        if options["part"]:
            job, given = prepare_job(list(sources), options)
            check_output(job)
            pca_options.check_feature_count(job.features.count)
            resolve_feature_weights(pca_options, job.features)
            # They are applied by merge: a part may have too few rows to be solved.
            saved_options = pca_options if solving_options else None
            value = replace(accumulate_job(job, given), pca_options=saved_options)
        else:
            given = parse_options(options)
            settings = create_settings(given)
            value = fit_source(list(sources), given, settings, pca_options, solver, check_output)
    if output is not None:
        api.save(value, output, overwrite=overwrite, storage_options=storage_options)
    print_summary(value, as_json)


@main.command()
@click.argument("states", metavar="STATE...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="FILE", required=True, help="The .npz file to save.")
@click.option("--allow-gaps", is_flag=True, help="Merge even if parts or rows are missing.")
@add_flags(*SOLVING_OPTIONS, "allow_duplicate_times", "storage_options")
@overwrite_flag
@json_flag
def merge(
    states: tuple[str, ...],
    output: str,
    allow_gaps: bool,
    allow_duplicate_times: bool | None,
    overwrite: bool,
    as_json: bool,
    storage_options: Any,
    **options: Any,
) -> None:
    """Merge saved states, rejecting overlapping or missing rows.

    The solving options that models and parts were fitted with are kept, unless overridden.
    Moments without any give moments, or a model with -k.
    """
    from streampca.api import functions as api
    from streampca.api import merging

    solving_options = pop_solving_options(options)
    _check_state_output(
        output, _get_canonical_names(states, storage_options), overwrite, storage_options
    )
    value = merging.merge_states(
        states, solving_options, allow_gaps, bool(allow_duplicate_times), storage_options
    )
    api.save(value, output, overwrite=overwrite, storage_options=storage_options)
    print_summary(value, as_json)


@main.command()
@click.argument("model", metavar="MODEL")
@sources_argument
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    required=True,
    help="A .zarr, .npy, .parquet, .csv or .nc path.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float16", "float32", "float64"]),
    help="Default: float32 for float32 or float16 data, else float64.",
)
@add_flags("columns", "keep", *RUNNING_OPTIONS)
@overwrite_flag
def transform(model: str, sources: tuple[str, ...], output: str, **options: Any) -> None:
    """Write every row's scores to disk."""
    from streampca.api import functions as api
    from streampca.decomposition.serialization import get_model
    from streampca.filesystem.location import Location
    from streampca.sources.output_guard import check_not_input

    storage_options = options["storage_options"]
    location = Location.parse(output, storage_options)
    check_not_input(location, _get_canonical_names([model], storage_options))
    fitted_model = get_model(
        api.load(model, storage_options=storage_options),
        Location.parse(model, storage_options).label,
    )
    fitted_model.transform(list(sources), output, **options)
    click.echo(f"Wrote {fitted_model.n_components} scores for each row to {location.label}")


@main.command()
@click.argument("state", metavar="STATE")
@add_flags("storage_options")
@json_flag
def info(state: str, storage_options: Any, as_json: bool) -> None:
    """Describe a saved state."""
    from streampca.api import functions as api

    print_summary(api.load(state, storage_options=storage_options), as_json)


@main.command()
def demo() -> None:
    """Write a store, fit it within a small memory budget and verify the result."""
    from streampca.cli.demo import run_demo

    for line in run_demo():
        click.echo(line)
