"""Making a state agree with the sources that it has read before, as ``on_change`` decides."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from streampca.errors import InvalidValueError
from streampca.execution.planning.job import Job
from streampca.execution.provenance.versions import regroup_versions
from streampca.execution.tasks.moments import extend_moments
from streampca.execution.verification import list_write_states, select_processed_rows
from streampca.incremental import change_errors as errors
from streampca.incremental.followed import UpdateSources
from streampca.incremental.legacy import upgrade_state
from streampca.incremental.matching import SourceMatcher
from streampca.incremental.removals import RemovalFinder
from streampca.schema.manifest import ManifestEntry, SourceManifest
from streampca.schema.row_set import RowSet
from streampca.sources.capabilities import WriteState
from streampca.stats.base_moments import list_segments
from streampca.stats.moments import Moments
from streampca.stats.segments import Segment, are_states_close, merge_segment_states

_MEMORY_LABEL = "data in memory"


class Reconciliation(NamedTuple):
    """``moments`` agree with the listings of ``job``, whose rows they may still lack."""

    moments: Moments
    job: Job
    is_changed: bool
    # A clause for each change that on_change="replace" has applied.
    replaced: list[str]


def reconcile_state(
    moments: Moments,
    sources: UpdateSources,
    state_label: str,
    *,
    verify: bool = False,
    is_cursor: bool = False,
) -> Reconciliation:
    """Check, relocate and recompute the rows of ``moments``, or raise `StreamPCAError`."""
    has_segments = not (is_cursor or moments.settings.is_order_dependent)
    revised: dict[str, str] = {}
    if not is_cursor:
        moments, sources, revised = upgrade_state(moments, sources, state_label)
    matcher = SourceMatcher(moments.manifest, sources, state_label, verify, has_segments, revised)
    matcher.match_sources()
    return _Reconciler(moments, matcher).reconcile(is_cursor)


class _Reconciler:
    def __init__(self, moments: Moments, matcher: SourceMatcher) -> None:
        self._moments, self._matcher, self._checks = moments, matcher, matcher.checks
        self._sources, self._label = matcher.sources, matcher.state_label
        self._job = matcher.sources.job
        self._policy = self._job.settings.on_change
        self._is_changed = bool(matcher.renames)
        self._entries: dict[str, ManifestEntry] = {}
        # The locations whose rows must leave the state, and a clause for each certain change.
        self._removed: list[str] = []
        self._causes = [check.cause for check in self._checks.values() if check.cause]

    def reconcile(self, is_cursor: bool) -> Reconciliation:
        self._collect_entries()
        if self._causes and is_cursor:
            raise errors.create_cursor_error(self._causes, self._label)
        if self._removed and not self._causes and self._policy == "error":
            raise errors.create_removal_error(self._removed, self._label)
        if self._removed:
            self._causes.append(errors.describe_removal(self._removed))
        if self._causes and self._policy != "replace":
            raise errors.create_modification_error(self._causes, self._label, self._policy)
        if not is_cursor:
            self._report_vanished_sources()
        has_stale_rows = any(check.stale_rows for check in self._checks.values())
        if self._causes and not self._matcher.has_segments:
            return self._restart()
        moments = self._moments
        if self._matcher.has_segments and (self._causes or self._is_changed or has_stale_rows):
            moments = self._reconcile_segments()
        else:
            moments = replace(moments, manifest=self._build_manifest())
        manifest = regroup_versions(moments.manifest, self._job, moments.segments)
        moments = replace(moments, manifest=manifest)
        return Reconciliation(moments, self._job, self._is_changed, self._causes)

    def _report_vanished_sources(self) -> None:
        """Nothing relates them to the new sources, but only the user can be sure of that."""
        if self._policy == "keep" or self._sources.inputs.keys() <= self._checks.keys():
            return
        removed = frozenset(self._removed)
        if vanished := [
            name
            for name, entry in self._entries.items()
            if name.startswith("/")
            and not (entry.is_removed or name in removed or self._sources.is_listed(name))
            and not os.path.exists(name.split("::")[0])
        ]:
            logging.getLogger("streampca").warning(
                "%s keeps the rows of sources that no longer exist: %s. If the new sources repeat "
                'those rows, fit a new state. Otherwise on_change="keep" silences this warning.',
                self._label,
                errors.format_locations(vanished),
            )

    def _build_manifest(self) -> SourceManifest:
        return self._moments.manifest.with_entries(self._entries.values())

    def _collect_entries(self) -> None:
        """Give each entry its current location and tokens, and find those that were removed."""
        finder = RemovalFinder(self._sources, self._matcher.renames)
        for saved in self._moments.manifest:
            location = self._matcher.renames.get(saved.location, saved.location)
            if check := self._checks.get(location):
                self._entries[location] = check.entry
                self._is_changed |= check.entry is not saved and (
                    {each.token for each in saved.versions}
                    != {each.token for each in check.entry.versions}
                )
                continue
            entry = saved if location == saved.location else replace(saved, location=location)
            followed = None if entry.is_removed else finder.find_removing_path(saved)
            if followed or (location in self._matcher.displaced and not entry.is_removed):
                self._is_changed = True
                if not entry.processed_rows:
                    continue
                if self._policy == "keep":
                    entry = replace(entry, is_removed=True, is_exhausted=False)
                elif self._policy == "replace" and followed and not followed.locations:
                    raise errors.create_empty_listing_error(followed.path.label, self._label)
                else:
                    self._removed.append(location)
            self._entries[location] = entry

    def _restart(self) -> Reconciliation:
        """A state that depends on row order can only be computed again from its first row."""
        unnamed = self._entries.keys() - self._sources.inputs.keys() - {*self._removed}
        if unnamed or self._moments.manifest.has_memory_rows:
            unreadable = errors.format_locations(sorted(unnamed)) or _MEMORY_LABEL
            raise errors.create_unreadable_error(self._causes, unreadable, self._label)
        inputs = []
        for location, job_input in self._sources.inputs.items():
            if entry := self._entries.get(location):
                rows = job_input.rows | entry.processed_rows.clip(
                    0, job_input.source.info.row_count
                )
                job_input = replace(job_input, rows=rows, requested_rows=rows)
            inputs.append(job_input)
        manifest = self._moments.manifest.with_entries(())
        empty = Moments(settings=self._job.settings, manifest=manifest)
        return Reconciliation(empty, replace(self._job, inputs=inputs), True, self._causes)

    def _reconcile_segments(self) -> Moments:
        renames, removed = self._matcher.renames, frozenset(self._removed)
        kept, dropped = [], []
        suspects: list[str] = []
        is_recomputed = False
        for segment in list_segments(self._moments):
            rows = {renames.get(name, name): each for name, each in segment.rows.items()}
            segment = replace(segment, rows=rows)
            stale = [name for name in rows if name in removed or self._is_stale(name, rows[name])]
            if not stale:
                kept.append(segment)
            elif unreadable := self._describe_unreadable(segment, removed):
                if any(name in removed or self._checks[name].cause for name in stale):
                    raise errors.create_unreadable_error(self._causes, unreadable, self._label)
                logging.getLogger("streampca").warning(
                    "%s was checked only by sampled rows, because %s has merged it with %s.",
                    errors.format_locations(stale),
                    self._label,
                    unreadable,
                )
                kept.append(segment)
            elif self._policy == "replace":
                dropped.append(segment)
                suspects += [n for n in stale if not (n in removed or self._checks[n].cause)]
            else:
                kept.append(self._confirm_segment(segment, stale))
                is_recomputed = True
        if not (dropped or is_recomputed):
            segments = tuple(kept) if len(kept) > 1 else ()
            return replace(self._moments, manifest=self._build_manifest(), segments=segments)
        self._is_changed = True
        if suspects:
            self._causes.append(f"{errors.format_locations(sorted({*suspects}))} may have changed")
        rows_to_read = self._remove_rows(dropped, removed)
        moments = self._merge_segments(kept)
        if not rows_to_read:
            return moments
        # These rows may have been rewritten, so they are checked for fill values as new rows are.
        job = self._create_job(
            rows_to_read, "appended" if self._job.settings.absent == "skip" else None
        )
        return extend_moments(moments, job, self._sources.options)

    def _is_stale(self, location: str, rows: RowSet) -> bool:
        check = self._checks.get(location)
        return check is not None and bool(check.stale_rows & rows)

    def _describe_unreadable(self, segment: Segment, removed: frozenset[str]) -> str:
        """The sources that keep ``segment`` from being read again, or an empty string."""
        if segment.has_memory_rows:
            return _MEMORY_LABEL
        others = [name for name in segment.rows if not (name in removed or name in self._checks)]
        unreadable = [name for name in others if self._entries[name].is_removed]
        for name in () if unreadable else others:
            job_input = self._sources.open_input(name)
            if job_input is None or self._matcher.check_entry(self._entries[name], job_input).cause:
                unreadable.append(name)
        return errors.format_locations(unreadable)

    def _create_job(
        self, rows_by_location: Mapping[str, RowSet], write_state: WriteState | None
    ) -> Job:
        """The job that reads these rows again, in the order of the manifest."""
        inputs = []
        for location in self._entries:
            if rows := rows_by_location.get(location):
                job_input = self._sources.open_input(location)
                assert job_input is not None
                job_input = select_processed_rows(job_input, rows, write_state)
                inputs.append(replace(job_input, requested_rows=rows))
        indexed = [replace(each, input_index=index) for index, each in enumerate(inputs)]
        return replace(self._job, inputs=indexed)

    def _confirm_segment(self, segment: Segment, stale: list[str]) -> Segment:
        """Read ``segment`` again. If its moments agree to rounding, its files were only touched."""
        settings, options = self._job.settings, self._sources.options
        for write_state in list_write_states(settings.absent):
            job = self._create_job(segment.rows, write_state)
            state = extend_moments(Moments(), job, options, is_segmented=False).scatter_state
            if are_states_close(segment.state, state, settings):
                # Keeping the new state leaves no change below the tolerance behind.
                return replace(segment, state=state.to_host())
        rows = f"{segment.rows[stale[0]]} of " if len(stale) == 1 else "rows of "
        cause = f"Some of the {rows}{errors.format_locations(stale)} have been rewritten"
        causes = [*filter(None, map(self._matcher.revised.get, stale))] or [cause]
        raise errors.create_modification_error(causes, self._label, self._policy)

    def _remove_rows(
        self, segments: Iterable[Segment], removed: frozenset[str]
    ) -> dict[str, RowSet]:
        """Take the rows of ``segments`` out of the entries. Return those that are still stored."""
        dropped_rows: dict[str, RowSet] = {}
        for segment in segments:
            for location, rows in segment.rows.items():
                dropped_rows[location] = dropped_rows.get(location, RowSet()) | rows
        for location in removed:
            del self._entries[location], dropped_rows[location]
        for location, rows in dropped_rows.items():
            job_input = self._sources.open_input(location)
            assert job_input is not None
            info = job_input.source.info
            entry = self._entries[location]
            is_exhausted = (
                entry.is_exhausted
                and job_input.version is not None
                and (job_input.version.token == entry.versions[0].token)
            )
            entry = replace(entry.remove_rows(rows, info.row_count), is_exhausted=is_exhausted)
            if not entry.processed_rows:
                columns = None if job_input.columns is None else tuple(job_input.columns.tolist())
                entry = replace(entry, column_count=info.schema.column_count, columns=columns)
            self._entries[location] = entry
            dropped_rows[location] = rows.clip(0, info.row_count - info.has_partial_last_row)
        return {location: rows for location, rows in dropped_rows.items() if rows}

    def _merge_segments(self, segments: list[Segment]) -> Moments:
        job, manifest = self._job, self._build_manifest()
        if not segments:
            return Moments(settings=job.settings, manifest=manifest)
        try:
            state = merge_segment_states(segments)
        except InvalidValueError as error:
            raise job.describe_invalid_value(error) from None
        dropped = sum(segment.row_count for segment in segments) - state.count
        parts = tuple(segments) if len(segments) > 1 else ()
        return Moments(state, job.features, job.settings, manifest, dropped, segments=parts)
