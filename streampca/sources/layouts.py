"""Directory layouts whose metadata, and not the listing, says which files hold the current rows."""

import posixpath
from collections.abc import Collection
from contextlib import suppress

from streampca.errors import StreamPCAError
from streampca.filesystem.location import Location

HUGGING_FACE_MARKERS = ("dataset_dict.json", "dataset_info.json")
_OBSOLETE_FILES = "files of earlier versions and deleted rows"
_CONTENTS_AND_ADVICE = {
    "Delta Lake": (_OBSOLETE_FILES, "deltalake and pass its record batches"),
    "Iceberg": (_OBSOLETE_FILES, "pyiceberg and pass its record batches"),
    "Hudi": (_OBSOLETE_FILES, "a Hudi reader and pass its record batches"),
    "Hugging Face": (
        "cache files and several splits",
        'datasets and pass the batches of one split, dataset.with_format("arrow").iter(10_000),',
    ),
}


def list_names(directory: Location) -> list[str]:
    paths = (path.rstrip("/") for path in directory.fs.ls(directory.path, detail=False))
    return [posixpath.basename(path) for path in paths if path != directory.path]


def check_plain_directory(directory: Location, names: Collection[str]) -> None:
    """Raise if ``directory``, whose entries are ``names``, is the root of such a layout."""
    if layout := _detect_layout(directory, names):
        contents, advice = _CONTENTS_AND_ADVICE[layout]
        raise StreamPCAError(
            f"{directory.label} has the {layout} layout, which can hold {contents}, so its files "
            f"are not its rows. Open it with {advice} to pca or accumulate. update cannot "
            "follow such a table, so fit it again after each change."
        )


def check_enclosing_directories(directory: Location) -> None:
    """Raise if ``directory`` is a partition, or the ``data`` directory, of a versioned table."""
    parent_path, name = posixpath.split(directory.path)
    while parent_path.strip("/") and ("=" in name or name == "data"):
        parent = directory.with_path(parent_path)
        # Access may be granted to the given directory only.
        with suppress(OSError):
            markers = ("_delta_log", ".hoodie", "metadata")
            check_plain_directory(parent, [name for name in markers if (parent / name).exists()])
        parent_path, name = posixpath.split(parent_path)


def _detect_layout(directory: Location, names: Collection[str]) -> str | None:
    if "_delta_log" in names:
        return "Delta Lake"
    if ".hoodie" in names:
        return "Hudi"
    if "dataset_dict.json" in names or (
        "dataset_info.json" in names and any(name.endswith(".arrow") for name in names)
    ):
        return "Hugging Face"
    if "metadata" in names and directory.fs.isdir((metadata := directory / "metadata").path):
        suffixes = (".metadata.json", ".metadata.json.gz")
        if any(name.endswith(suffixes) for name in list_names(metadata)):
            return "Iceberg"
    return None
