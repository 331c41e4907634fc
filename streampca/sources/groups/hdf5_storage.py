"""Finding the parts of an HDF5 dataset that are not stored, which HDF5 reads without an error."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import h5py
import numpy as np

from streampca.array_types import Array, BoolArray
from streampca.errors import IncompleteError, ReadError
from streampca.schema.chunks import ChunkBoundaries

# The starts and the stops of the selected intervals along each axis.
type Selection = list[tuple[Array, Array]]
# HDF5 itself overflows its stack on a cycle of virtual datasets.
_MAX_VIRTUAL_DEPTH = 16


class Storage(NamedTuple):
    """``stored_chunks`` has a flag for each chunk, or is None if all are stored."""

    chunks: list[ChunkBoundaries] | None = None
    stored_chunks: BoolArray | None = None
    # The real paths of the other files that hold its values.
    files: tuple[str, ...] = ()


def get_fill_value(dataset: Any) -> Any:
    """What an unwritten element reads as. If HDF5 never fills, h5py's buffer holds zeros."""
    never_fills = dataset.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER
    return dataset.dtype.type(0) if never_fills else dataset.fillvalue


def inspect_storage(
    dataset: Any, label: str, is_missing: Callable[[Any], bool], depth: int = 0
) -> Storage:
    """``is_missing`` tells whether a stored value is decoded as NaN."""
    if dataset.is_virtual:
        return _inspect_virtual(dataset, label, is_missing, depth)
    if dataset.external:
        return Storage(files=tuple(map(os.path.realpath, _iterate_external_files(dataset, label))))
    if dataset.chunks:
        return Storage([*map(ChunkBoundaries, dataset.chunks)], _find_stored_chunks(dataset))
    is_allocated = dataset.id.get_storage_size()
    return Storage(None, None if is_allocated else np.zeros((1,) * dataset.ndim, bool))


def _find_stored_chunks(dataset: Any) -> BoolArray | None:
    chunk_shape = dataset.chunks
    counts = [-(-length // size) for length, size in zip(dataset.shape, chunk_shape, strict=True)]
    if dataset.id.get_num_chunks() == math.prod(counts):
        return None
    is_stored = np.zeros(counts, bool)

    def mark_stored(chunk: Any) -> None:
        # An active writer may have added chunks beyond the shape that was read.
        with suppress(IndexError):
            is_stored[tuple(np.floor_divide(chunk.chunk_offset, chunk_shape))] = True

    dataset.id.chunk_iter(mark_stored)
    return None if is_stored.all() else is_stored


def _inspect_virtual(
    dataset: Any, label: str, is_missing: Callable[[Any], bool], depth: int
) -> Storage:
    """A source that lacks values is refused. A region without a source is an absent chunk."""
    if depth > _MAX_VIRTUAL_DEPTH:
        raise ReadError(f"{label} is a virtual dataset that is its own source.")
    files: dict[str, None] = {}
    mapped: list[Selection] = []
    for space, file_name, name, source_space in dataset.virtual_sources():
        selections = _list_selections(space, dataset.shape)
        for names, part in _expand_pattern(file_name, name, space, selections):
            with ExitStack() as stack:
                handle = dataset.file
                if names[0] != ".":
                    path = _find_source_file(dataset, names[0], label)
                    handle = stack.enter_context(_open_source_file(path))
                    files[os.path.realpath(path)] = None
                source_label = f"{names[1]} in {handle.filename}"
                if not isinstance(source := handle.get(names[1]), h5py.Dataset):
                    raise ReadError(
                        f"{label} is a virtual dataset whose source {source_label} is missing."
                    )
                storage = inspect_storage(source, source_label, is_missing, depth + 1)
                files |= dict.fromkeys(storage.files)
                if not _is_source_complete(source, source_space, part, storage, is_missing):
                    raise IncompleteError(
                        f"{label} is a virtual dataset whose source {source_label} is truncated or "
                        "partly unwritten, so HDF5 would read fill values. Complete it, or pass "
                        "the source files, to which absent= applies."
                    )
            mapped += part
    return Storage(*_find_mapped_chunks(mapped, dataset.shape), tuple(files))


def _open_source_file(path: str) -> Any:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "already open for write" not in str(error):
            raise
        return h5py.File(path, "r", swmr=True)


def _find_source_file(dataset: Any, name: str, label: str) -> str:
    """Search where HDF5 does."""
    directory = os.path.dirname(os.path.abspath(dataset.file.filename))
    prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    prefixes = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), prefix]
    directories = [each.replace("${ORIGIN}", directory) for each in prefixes if each]
    relative_name = os.path.basename(name) if os.path.isabs(name) else name
    candidates = [name] * os.path.isabs(name)
    candidates += [os.path.join(each, relative_name) for each in (*directories, directory, "")]
    if (path := next(filter(os.path.exists, candidates), None)) is None:
        raise ReadError(f"{label} is a virtual dataset whose source file {name} is missing.")
    return path


def _expand_pattern(
    file_name: str, name: str, space: Any, selections: list[Selection]
) -> Iterator[tuple[list[str], list[Selection]]]:
    """The names of each source, and its region. In a name, "%b" is the index of a block."""
    parts = [each.split("%%") for each in (file_name, name)]
    if not any("%b" in piece for pieces in parts for piece in pieces):
        yield ["%".join(pieces) for pieces in parts], selections
        return
    axis = space.get_regular_hyperslab()[2].index(h5py.h5s.UNLIMITED)
    for index, (start, stop) in enumerate(zip(*selections[0][axis], strict=True)):
        block = [*selections[0]]
        block[axis] = np.array([start]), np.array([stop])
        yield ["%".join(each.replace("%b", str(index)) for each in p) for p in parts], [block]


def _list_selections(space: Any, shape: tuple[int, ...]) -> list[Selection]:
    """The selection of a dataspace. An unlimited one ends at ``shape``."""
    if (kind := space.get_select_type()) == h5py.h5s.SEL_NONE:
        return []
    if kind == h5py.h5s.SEL_ALL:
        return [[(np.array([0]), np.array([length])) for length in shape]]
    if not space.is_regular_hyperslab():
        corners = space.get_select_hyper_blocklist().astype(np.int64)[..., np.newaxis]
        return [[*zip(first, last + 1, strict=True)] for first, last in corners]
    selection, unlimited = [], h5py.h5s.UNLIMITED
    for start, stride, count, block, length in zip(
        *space.get_regular_hyperslab(), shape, strict=True
    ):
        stop = length if unlimited in (count, block) else start + (count - 1) * stride + block
        if block == unlimited or count == 1 or (stride == block and count != unlimited):
            selection.append((np.array([start]), np.array([max(start, stop)])))
        else:
            starts = np.arange(start, stop, stride)
            selection.append((starts, np.minimum(starts + block, stop)))
    return [selection]


def _count_values(selections: list[Selection]) -> int:
    return sum(math.prod(int((b - a).sum()) for a, b in selection) for selection in selections)


def _is_source_complete(
    source: Any,
    space: Any,
    mapped: list[Selection],
    storage: Storage,
    is_missing: Callable[[Any], bool],
) -> bool:
    """Whether ``source`` has the values that ``space`` selects for the ``mapped`` region."""
    selections = _list_selections(space, source.shape)
    if _count_values(selections) < _count_values(mapped) or any(
        stops.max(initial=0) > length
        for selection in selections
        for (_, stops), length in zip(selection, source.shape, strict=True)
    ):
        return False
    if storage.stored_chunks is None or is_missing(get_fill_value(source)):
        return True
    return storage.chunks is not None and all(
        storage.stored_chunks[_index_chunks(selection, storage.chunks)].all()
        for selection in selections
    )


def _index_chunks(selection: Selection, chunks: list[ChunkBoundaries]) -> Any:
    """The index of the chunks that ``selection`` intersects, in an array of flags."""
    indices = [
        [
            index
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
            for index in range(boundaries.find_chunk(start), boundaries.count_chunks(stop))
        ]
        for (starts, stops), boundaries in zip(selection, chunks, strict=True)
    ]
    return np.ix_(*indices)


def _find_mapped_chunks(
    mapped: list[Selection], shape: tuple[int, ...]
) -> tuple[list[ChunkBoundaries] | None, BoolArray | None]:
    """Divide the array at the edges of the ``mapped`` regions, unless they cover all of it."""
    edges = [
        np.unique(np.concatenate([[0, length], *(np.r_[each[axis]] for each in mapped)]))
        for axis, length in enumerate(shape)
    ]
    chunks = [ChunkBoundaries(np.diff(each).tolist()) for each in edges]
    is_mapped = np.zeros([len(each) - 1 for each in edges], bool)
    for selection in mapped:
        is_mapped[_index_chunks(selection, chunks)] = True
    return (None, None) if is_mapped.all() else (chunks, is_mapped)


def _iterate_external_files(dataset: Any, label: str) -> Iterator[str]:
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    prefix = prefix.replace("${ORIGIN}", os.path.dirname(dataset.file.filename) or ".")
    remaining_bytes = dataset.nbytes
    for name, offset, max_bytes in dataset.external:
        if not (used_bytes := min(max_bytes, remaining_bytes)):
            continue
        remaining_bytes -= used_bytes
        if not os.path.exists(path := os.path.join(prefix, name)):
            raise ReadError(f"{label} is stored in the external file {path}, which is missing.")
        if (size := os.path.getsize(path)) < offset + used_bytes:
            raise IncompleteError(
                f"{label} is stored in the external file {path}, which is truncated or still "
                f"being written: it has {size:,} of {offset + used_bytes:,} bytes."
            )
        yield path
