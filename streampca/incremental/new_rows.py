"""Accumulating only the rows that are not yet in a state's manifest."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from streampca.errors import StreamPCAError
from streampca.execution.planning.job import Job, JobInput
from streampca.execution.planning.opening import open_job
from streampca.execution.planning.selection import select_features
from streampca.execution.provenance.unwritten import UnwrittenRowsError, find_ready_stop
from streampca.execution.tasks.moments import extend_moments
from streampca.incremental.followed import FollowingOpener, UpdateSources, attach_listings
from streampca.options import Options, UpdateOptions
from streampca.schema.manifest import ManifestEntry
from streampca.sources.capabilities import ChunkedStorage, implements
from streampca.stats.moments import Moments
from streampca.stats.settings import Settings, create_settings

# The delays between retries, which let an append in progress finish.
_RETRY_DELAYS_SECONDS = (0.2, 0.8, 2.0)


class UpdateProgress(NamedTuple):
    """The updated moments. ``deferred`` has a message for each source with unready rows."""

    moments: Moments
    new_row_count: int
    deferred: list[str]


def open_update_sources(
    initial: Moments, source: Any, options: Options, changes: UpdateOptions, state_label: str
) -> UpdateSources:
    """Open and list ``source`` with the settings of ``initial``."""
    settings = _resolve_settings(initial, options, state_label)
    settings = replace(settings, on_change=changes.on_change or settings.on_change)
    weights_kind, _, weights_name = (initial.settings.weights or "").partition(":")
    if options.weights is None and weights_kind:
        if weights_kind == "array":
            raise StreamPCAError(
                f"{state_label} was made with an array of row weights. Pass weights= again."
            )
        options = replace(options, weights=weights_name)
    if initial.count and options.weights is not None and not weights_kind:
        raise StreamPCAError(
            f"{state_label} was made without row weights, and an update cannot add them. "
            "Omit weights=, or pass another state path."
        )
    deferred: list[str] = []
    selects_columns = options.columns is not None or options.exclude is not None
    # Row selections and separate weights refer to positions among all the files.
    opens_all = (
        changes.verify
        or settings.is_order_dependent
        or options.rows is not None
        or (options.weights is not None and weights_kind != "column")
    )
    opener = FollowingOpener(
        settings.variable,
        options.storage_options,
        deferred,
        sample_dims=settings.sample_dims,
        manifest=None if opens_all else initial.manifest,
        opens_first_file=selects_columns,
    )
    features = initial.features if initial.n_features else None
    if features and options.columns is not None:
        features = replace(features, is_selected=True)
    job = open_job(
        source,
        options,
        settings,
        features,
        owner=state_label,
        forbid_extra_columns=True,
        opener=opener,
    )
    job.check_persistent("An update")
    if features and job.inputs and selects_columns:
        weights_column = weights_name if weights_kind == "column" else None
        selected = select_features(job.inputs[0].source, options, weights_column, features)
        if (selected.names or selected.positions) != (features.names or features.positions):
            raise StreamPCAError(
                f"{state_label} was made from other columns than columns= and exclude= select. "
                "Omit those options, or pass another state path."
            )
    return UpdateSources(attach_listings(job, options), options, deferred, opener)


def _resolve_settings(initial: Moments, options: Options, state_label: str) -> Settings:
    if options.part is not None:
        raise StreamPCAError(
            f"update does not support part={options.part}. Fit each part, then merge the results."
        )
    settings = create_settings(options, initial.settings)
    if initial.n_features:
        initial.settings.check_compatible(settings, state_label)
    return settings


def add_new_rows(
    initial: Moments,
    job: Job,
    options: Options,
    save_checkpoint: Callable[[Moments], None] | None = None,
    post_pass_bytes: int = 0,
) -> UpdateProgress:
    """Accumulate the fully written rows of ``job`` that the manifest of ``initial`` lacks.

    ``post_pass_bytes`` is the memory that the solver needs, which the budget check includes.
    """
    manifest = initial.manifest
    inputs = [
        _select_unprocessed_rows(job_input, manifest.get(job_input.source.info.location), options)
        for job_input in job.inputs
    ]
    has_active_writer = any(map(_may_be_appending, inputs))
    deferred = []
    for job_input in inputs:
        stop, reason = find_ready_stop(job_input, job.settings)
        if unready_rows := job_input.rows.clip(stop, job_input.rows.stop):
            deferred.append(
                f"{job_input.source.info.label}: its last {unready_rows.count:,} rows "
                f"({unready_rows}) {reason}."
            )
            inputs[job_input.input_index] = replace(
                job_input,
                rows=job_input.rows.clip(0, stop),
                requested_rows=job_input.requested_rows - unready_rows,
            )
    job = replace(job, inputs=inputs)
    if not any(job_input.rows for job_input in inputs):
        return UpdateProgress(initial, 0, deferred)
    for delay in (*(_RETRY_DELAYS_SECONDS if has_active_writer else ()), None):
        try:
            moments = extend_moments(initial, job, options, save_checkpoint, post_pass_bytes)
            break
        except UnwrittenRowsError:
            if delay is None:
                raise
            time.sleep(delay)
    return UpdateProgress(moments, sum(job_input.rows.count for job_input in inputs), deferred)


def _may_be_appending(job_input: JobInput) -> bool:
    """Whether a writer may have resized the source without having written all the new rows."""
    return (
        bool(job_input.rows)
        and job_input.fill_data_columns is not None
        and job_input.source.info.fill_value is not None
        and implements(job_input.source, ChunkedStorage)
        and not job_input.source.is_size_stable()
    )


def _select_unprocessed_rows(
    job_input: JobInput, entry: ManifestEntry | None, options: Options
) -> JobInput:
    rows = options.rows
    # An explicit stop or a mask asserts that the selected rows are written.
    is_committed = rows is not None and not (isinstance(rows, slice) and rows.stop is None)
    return replace(
        job_input,
        rows=job_input.rows - entry.processed_rows if entry else job_input.rows,
        fill_data_columns=None if is_committed else frozenset(),
    )
