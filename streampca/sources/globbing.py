"""Matching a glob. fsspec's own matching omits a directory that it cannot list."""

import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from streampca.filesystem.location import Location
from streampca.sources.duplicates import check_no_link_cycle


def split_pattern(pattern: Location) -> tuple[Location, list[str]]:
    """The directory that precedes the first wildcard, and the path segments that follow it."""
    root_length = re.split(r"[*?\[]", pattern.path)[0].rfind("/")
    root = pattern.with_path(pattern.path[: max(root_length, 0)] or "/")
    return root, pattern.path[root_length + 1 :].split("/")


def match_pattern(pattern: Location) -> dict[str, str]:
    """The fsspec type of each match, by path."""
    if pattern.fs.async_impl:
        # An object store lists a whole prefix at once, and raises if that fails.
        matches = pattern.fs.glob(pattern.path, detail=True)
        return {path: entry["type"] for path, entry in matches.items()}
    root, segments = split_pattern(pattern)
    return dict(_iterate_matches(pattern, root.path or "/", segments))


def _iterate_matches(
    pattern: Location, directory: str, segments: list[str]
) -> Iterator[tuple[str, str]]:
    segment, *remaining = segments
    try:
        entries = pattern.fs.ls(directory, detail=True)
    except FileNotFoundError, NotADirectoryError:
        return
    if segment == "**" and remaining:
        yield from _iterate_matches(pattern, directory, remaining)
    for entry in entries:
        name = posixpath.basename(path := entry["name"].rstrip("/"))
        if path == directory or name.startswith(".") or not fnmatchcase(name, segment):
            continue
        if not remaining:
            yield path, entry["type"]
        elif entry["type"] == "directory" or (entry["type"] != "file" and pattern.fs.isdir(path)):
            if pattern.is_local:
                check_no_link_cycle(path)
            yield from _iterate_matches(pattern, path, segments if segment == "**" else remaining)
