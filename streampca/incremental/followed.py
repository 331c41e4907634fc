"""Opening the sources of an update, and recording what each directory or glob lists."""

import posixpath
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from glob import has_magic, translate
from typing import Any

from streampca.errors import NotFoundError, ReadError, StreamPCAError
from streampca.execution.planning.job import Job, JobInput
from streampca.execution.planning.opening import open_job
from streampca.execution.provenance.read_log import find_link_path
from streampca.execution.provenance.versions import attach_versions
from streampca.filesystem.location import Location
from streampca.options import Options
from streampca.schema.manifest import ManifestEntry, SourceManifest
from streampca.sources.base import Source
from streampca.sources.discovery import SourceOpener, is_path
from streampca.sources.listing import DataFile
from streampca.sources.version_tokens import get_file_token


@dataclass(frozen=True)
class FollowedPath:
    """A path that the call names, with the locations of the sources that it lists."""

    path: Location
    locations: frozenset[str]

    @cached_property
    def name(self) -> str:
        return self.path.canonical_name

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        names = {self.name, self.path.path} if has_magic(self.path.label) else ()
        return [
            re.compile(translate(name, recursive=True, include_hidden=True, seps="/"))
            for name in names
        ]

    def contains(self, location: str) -> bool:
        """Whether this path, resolved or as spelled, would list ``location`` if it existed."""
        name = location.split("::")[0]
        if f"{name}/".startswith((f"{self.name}/", f"{self.path.path}/")):
            return True
        while self._patterns and "/" in name.strip("/"):
            if any(pattern.match(name) for pattern in self._patterns):
                return True
            name = posixpath.dirname(name)
        return False


@dataclass
class FollowingOpener(SourceOpener):
    """It does not open a file that ``manifest`` holds whole and whose token is unchanged.

    Without a ``manifest``, it opens every file.
    """

    manifest: SourceManifest | None = None
    # Whether one file is opened in any case, to check the options against it.
    opens_first_file: bool = False
    followed: list[FollowedPath] = field(default_factory=list)
    skipped_locations: list[str] = field(default_factory=list)
    # The token that each file had before it was opened.
    _tokens: dict[str, str | None] = field(default_factory=dict)

    def open_one(self, data: Any, label: str | None = None) -> list[Source]:
        skipped_count = len(self.skipped_locations)
        sources = super().open_one(data, label)
        if is_path(data):
            opened = (str(source.info.location) for source in sources)
            locations = frozenset([*opened, *self.skipped_locations[skipped_count:]])
            self.followed.append(
                FollowedPath(Location.parse(data, self.storage_options), locations)
            )
        return sources

    def _open_file(self, file: DataFile) -> Source | None:
        if self.manifest is not None and file.format_name != "zarr":
            name = file.location.canonical_name
            try:
                token = self._tokens[name] = get_file_token(file.location)
            except Exception:  # Opening the file reports the error.
                token = None
            entry = self.manifest.get(name)
            must_open, self.opens_first_file = self.opens_first_file, False
            # A file that is reached through a new link is opened, so that the link is recorded.
            must_open |= (
                file.location.path not in (name, entry and entry.link_path)
                and file.location.is_local
            )
            if entry and entry.is_exhausted and _get_tokens(entry) == {token} and not must_open:
                self.skipped_locations.append(name)
                return None
        return super()._open_file(file)

    def annotate_manifest(self, manifest: SourceManifest, job: Job) -> SourceManifest:
        """Record which of the job's files need not be opened again, and which are linked to."""
        annotated = []
        for job_input in job.inputs:
            if (entry := manifest.get(job_input.source.info.location)) is None:
                continue
            is_exhausted = entry.processed_rows.count == job_input.source.info.row_count and (
                _get_tokens(entry) == {self._tokens.get(entry.location, "")} != {""}
            )
            link_path = find_link_path(job_input.source.info) or entry.link_path
            annotated.append(replace(entry, is_exhausted=is_exhausted, link_path=link_path))
        return manifest.replace_entries(annotated)


def _get_tokens(entry: ManifestEntry) -> set[str | None]:
    return {version.token for version in entry.versions}


@dataclass
class UpdateSources:
    """The job of an update or a cursor, and access to the state's other sources."""

    job: Job
    options: Options
    # Messages about files that are not ready.
    deferred: list[str] = field(default_factory=list)
    opener: FollowingOpener = field(default_factory=FollowingOpener)
    _reopened: dict[str, JobInput | None] = field(default_factory=dict)

    @cached_property
    def inputs(self) -> dict[str, JobInput]:
        return {str(each.source.info.location): each for each in self.job.inputs}

    @cached_property
    def skipped_locations(self) -> frozenset[str]:
        return frozenset(self.opener.skipped_locations)

    def is_listed(self, location: str) -> bool:
        return location in self.inputs or location in self.skipped_locations

    def exists(self, location: str) -> bool:
        return Location.parse(location.split("::")[0], self.options.storage_options).exists()

    def find_removing_path(self, entry: ManifestEntry) -> FollowedPath | None:
        """The directory or glob of this call that no longer has the source of ``entry``."""
        if self.is_listed(entry.location):
            return None
        for followed in self.opener.followed:
            is_linked = entry.link_path is not None and followed.contains(entry.link_path)
            if (is_linked and not self.deferred) or (
                (is_linked or followed.contains(entry.location)) and not self.exists(entry.location)
            ):
                return followed
        return None

    def open_input(self, location: str) -> JobInput | None:
        """The input at ``location``, even if the job lacks it. None if it cannot be read again."""
        if location in self.inputs:
            return self.inputs[location]
        if location not in self._reopened:
            self._reopened[location] = self._reopen_input(location)
        return self._reopened[location]

    def _reopen_input(self, location: str) -> JobInput | None:
        job, path = self.job, location.split("::")[0]
        # Separate weights match only the sources of the call that passed them.
        if not (job.settings.weights or "column:").startswith("column:"):
            return None
        # Without a URL in this call, the endpoint and the credentials are unknown.
        if "://" in path and all(followed.path.is_local for followed in self.opener.followed):
            return None
        options = replace(self.options, rows=None)
        # An array in a Zarr group is opened through the group if it was selected by name.
        for name in dict.fromkeys([path, path.removesuffix(f"/{job.settings.variable}")]):
            try:
                opened = open_job(name, options, job.settings, job.features)
            except NotFoundError:
                return None
            except ReadError:
                raise
            except StreamPCAError:
                continue
            if [each.source.info.location for each in opened.inputs] == [location]:
                return attach_listings(opened, options).inputs[0]
        return None


def attach_listings(job: Job, options: Options) -> Job:
    """List whole sources, because the rows that a state holds are checked against the listing."""
    # Under "keep", a removed file leaves its segment unable to confirm the others.
    records_checksums = job.settings.on_change == "keep"
    return attach_versions(job, options, lists_all_rows=True, records_checksums=records_checksums)
