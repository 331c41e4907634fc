"""Which of the sources that an update does not list count as removed. The others are left alone."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from streampca.errors import StreamPCAError
from streampca.filesystem.location import Location
from streampca.incremental.followed import FollowedPath, UpdateSources
from streampca.schema.manifest import ManifestEntry
from streampca.sources.layouts import check_plain_directory

_TABLE_MARKERS = ("_delta_log", ".hoodie", "metadata")


@dataclass
class RemovalFinder:
    """``moves`` has the new location of each source that has moved, by its old one."""

    sources: UpdateSources
    moves: Mapping[str, str]

    def find_removing_path(self, entry: ManifestEntry) -> FollowedPath | None:
        """The path of this call that would list the source of ``entry`` if it were current."""
        sources, location = self.sources, entry.location
        if sources.is_listed(location):
            return None
        if followed := sources.find_removing_path(entry):
            return followed
        for root, followed in self._vacated_roots.items():
            if location.startswith(f"{root}/") and not sources.exists(location):
                return followed
        # A table keeps the files of its earlier versions, so their existence means nothing.
        roots = self._table_roots.items()
        return next((path for root, path in roots if location.startswith(f"{root}/")), None)

    @cached_property
    def _vacated_roots(self) -> dict[str, FollowedPath]:
        """The directories that the named paths were moved from."""
        origins = {new: old for old, new in self.moves.items()}
        roots = {}
        for followed in self.sources.opener.followed:
            prefix = re.split(r"[*?\[]", f"{followed.name}/")[0].rpartition("/")[0]
            for location in followed.locations & origins.keys():
                new, old = (name.split("::")[0] for name in (location, origins[location]))
                depth = max(1, new.removeprefix(prefix).count("/"))
                old_root, new_root = (name.rsplit("/", depth)[0] for name in (old, new))
                if old_root != new_root and old_root.strip("/"):
                    roots[old_root] = followed
        return roots

    @cached_property
    def _table_roots(self) -> dict[str, FollowedPath]:
        """The tables with a transaction log, of which the call names single files."""
        directories = {
            directory: followed
            for followed in self.sources.opener.followed
            if followed.name in followed.locations and followed.path.suffix == ".parquet"
            for directory in _iterate_possible_roots(followed.name)
        }
        storage_options = self.sources.options.storage_options
        return {
            directory: followed
            for directory, followed in directories.items()
            if _is_table_root(Location.parse(directory, storage_options))
        }


def _iterate_possible_roots(file_name: str) -> Iterator[str]:
    yield (directory := posixpath.dirname(file_name))
    while "=" in (name := posixpath.basename(directory)) or name == "data":
        yield (directory := posixpath.dirname(directory))


def _is_table_root(directory: Location) -> bool:
    try:
        names = [name for name in _TABLE_MARKERS if (directory / name).exists()]
    except OSError:
        # Access may be granted to the named files only.
        return False
    try:
        check_plain_directory(directory, names)
    except StreamPCAError:
        return True
    return False
