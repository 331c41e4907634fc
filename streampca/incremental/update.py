"""One update of a state file: lock it, add the new rows, solve again and save."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from streampca.decomposition.pca_options import PCAOptions
from streampca.decomposition.serialization import (
    Savable,
    from_state_file,
    get_moments,
    get_pca_options,
    to_state_file,
)
from streampca.decomposition.solvers.scatter import solve_moments
from streampca.errors import StreamPCAError
from streampca.execution.checkpoint import Checkpoint, open_checkpoint
from streampca.execution.planning.applicability import check_options_apply
from streampca.execution.planning.roundoff import RoundoffTracker
from streampca.filesystem.location import Location
from streampca.incremental.change_errors import format_causes
from streampca.incremental.changes import reconcile_state
from streampca.incremental.new_rows import add_new_rows, open_update_sources
from streampca.options import Options, PathLike, UpdateOptions
from streampca.persistence.shared_state import ConflictError, SharedState
from streampca.sources.output_guard import check_not_input, check_output
from streampca.stats.accumulator import Accumulator
from streampca.stats.all_reduce import compute_digest
from streampca.stats.moments import Moments
from streampca.stats.settings import Settings

# These are saved even by an update that adds no rows.
_POLICY_OPTIONS = ("on_change", "allow_duplicate_times")


class UpdateResult(NamedTuple):
    """The updated state, the count of added rows, and messages about deferred and replaced rows."""

    value: Savable
    new_row_count: int
    deferred: list[str]
    replaced: list[str]


def update_state(
    path: PathLike,
    source: Any,
    pca_keywords: dict[str, Any],
    window: int | None,
    half_life: float | None,
    options: Options,
    changes: UpdateOptions,
) -> UpdateResult:
    """Add the new rows of ``source`` to the state at ``path``. An empty state is not saved."""
    location = Location.parse(path, options.storage_options)
    pca_keywords = {name: value for name, value in pca_keywords.items() if value is not None}
    PCAOptions(**pca_keywords)  # Validates the values before the file is locked.
    window_settings = Settings(window=window, half_life=half_life)
    check_output(location, ())
    if (checkpoint := options.checkpoint) is not None:
        check_not_input(
            Location.parse(checkpoint, options.storage_options), [location.canonical_name]
        )
    while True:
        try:
            with SharedState(location) as file:
                return _update_locked_state(
                    file, source, pca_keywords, window_settings, options, changes
                )
        except ConflictError:
            # A concurrent update saved first, so retry from its state.
            continue


def _update_locked_state(
    file: SharedState,
    source: Any,
    pca_keywords: dict[str, Any],
    window_settings: Settings,
    options: Options,
    changes: UpdateOptions,
) -> UpdateResult:
    label = file.location.label
    previous = from_state_file(file.state, label) if file.state else None
    initial = (
        Moments(settings=window_settings) if previous is None else get_moments(previous, label)
    )
    window, half_life = initial.settings.window, initial.settings.half_life
    requested = window_settings.window, window_settings.half_life
    if window_settings.is_order_dependent and requested != (window, half_life):
        raise StreamPCAError(
            f"{label} was made with window={window} and half_life={half_life}, which an update "
            "cannot change. Omit those options, or pass another state path."
        )
    previous_pca_options = get_pca_options(previous)
    pca_options = (
        replace(previous_pca_options or PCAOptions(), **pca_keywords)
        if pca_keywords or previous is None
        else previous_pca_options
    )
    sources = open_update_sources(initial, source, options, changes, label)
    job, value = sources.job, initial if previous is None else previous
    if not (job.inputs or len(initial.manifest)):
        return UpdateResult(value, 0, sources.deferred, [])
    if job.inputs and options.variable != initial.settings.variable:
        check_options_apply(Options(variable=options.variable), job.sources)
    input_locations = job.list_locations() + initial.manifest.list_locations()
    check_not_input(file.location, input_locations)
    if options.checkpoint is not None:
        check_not_input(
            Location.parse(options.checkpoint, options.storage_options), input_locations
        )
    post_pass_bytes = pca_options.estimate_solver_bytes(job.features.count) if pca_options else 0
    with open_checkpoint(
        job, options, "moments", update=file.location.canonical_name
    ) as checkpoint:
        resumed = _resume_from_checkpoint(checkpoint, initial, job.settings)
        moments, job, is_changed, replaced = reconcile_state(
            resumed, sources, label, verify=bool(changes.verify)
        )
        if moments.count:  # Merging the segments again does not keep it.
            moments = replace(moments, unit_roundoff=resumed.unit_roundoff)
        if replaced:
            moments = RoundoffTracker(moments.unit_roundoff, job).annotate_moments(moments)
        save = partial(checkpoint.save, base=compute_digest(initial)) if checkpoint else None
        moments, new_row_count, deferred = add_new_rows(
            moments, job, options, save, post_pass_bytes
        )
        if not job.settings.allow_duplicate_times:
            moments.manifest.check_distinct_times(job.features.quantity.calendar)
        if replaced and not moments.count:
            raise StreamPCAError(
                f'{format_causes(replaced)}, and on_change="replace" would leave {label} without '
                "rows. Update again when the sources have data."
            )
        policies = {name: getattr(job.settings, name) for name in _POLICY_OPTIONS}
        is_changed |= resumed is not initial
        is_changed |= replace(initial.settings, **policies) != initial.settings
        if moments.count and (is_changed or new_row_count or pca_options != previous_pca_options):
            moments = replace(
                moments,
                features=replace(moments.features, is_selected=job.features.is_selected),
                settings=replace(moments.settings, **policies),
                pca_options=None,
                manifest=sources.opener.annotate_manifest(moments.manifest, job),
            )
            value = solve_moments(moments, pca_options) if pca_options else moments
            if pca_options is None and isinstance(previous, Accumulator):
                value = Accumulator.from_moments(moments)
            file.replace(to_state_file(value))
        if checkpoint:
            checkpoint.remove()
    return UpdateResult(value, new_row_count, sources.deferred + deferred, replaced)


def _resume_from_checkpoint(
    checkpoint: Checkpoint | None, initial: Moments, settings: Settings
) -> Moments:
    """Return the checkpoint's moments if they continue ``initial``, and otherwise ``initial``."""
    if checkpoint is None or checkpoint.saved is None:
        return initial
    saved = checkpoint.saved.moments
    checkpoint.check_parameters()
    if initial.manifest.covers(saved.manifest):
        return initial
    # Moves and replacements change the manifest, so the initial state is identified by its digest.
    has_same_base = checkpoint.saved.details.get("base", "") == compute_digest(initial)
    if not (has_same_base or saved.manifest.covers(initial.manifest)):
        raise checkpoint.create_mismatch_error("was made from an earlier version of the state")
    checkpoint.check_settings(replace(settings, on_change=saved.settings.on_change))
    return saved
