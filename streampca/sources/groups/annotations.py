"""AnnData's ``obs`` and ``var`` tables: the names of cells and genes, and masks of genes."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streampca.array_types import Array
from streampca.errors import StreamPCAError
from streampca.schema.samples import CoordinateArray, SampleAxes
from streampca.sources.base import Source
from streampca.sources.capabilities import replace_info
from streampca.sources.groups.base import Group, Node, decode_strings


class GeneTable(NamedTuple):
    """The index of a ``var`` table, and its boolean columns."""

    names: list[str]
    masks: dict[str, Array]

    @staticmethod
    def from_frame(var: Any) -> GeneTable:
        boolean_columns = [name for name, dtype in var.dtypes.items() if dtype.kind == "b"]
        masks = {str(name): var[name].to_numpy(bool, na_value=False) for name in boolean_columns}
        return GeneTable([str(name) for name in var.index], masks)


def is_data_frame(node: Node | None) -> bool:
    """Old files store a data frame as a structured array, and new ones as a group of columns."""
    return node is not None and bool(node.dtype.names or "_index" in node.attrs)


def load_gene_table(group: Group, path: str) -> GeneTable:
    if (node := group.get_node(path)) is None or not is_data_frame(node):
        return GeneTable([], {})
    if node.dtype.names:
        table = group.load_array(path)
        masks = {name: table[name] for name in node.dtype.names if table.dtype[name].kind == "b"}
    else:
        masks = {
            name: _load_column(group, f"{path}/{name}")
            for name in decode_strings(np.ravel(node.attrs.get("column-order", [])))
            if (column := group.get_node(f"{path}/{name}"))
            and (column.dtype == bool or "boolean" in str(column.attrs.get("encoding-type")))
        }
    return GeneTable(_load_index(group, path, node), masks)


def load_cell_names(group: Group, path: str) -> Array | None:
    """The index of the data frame at ``path``, or the array of names there."""
    if (node := group.get_node(path)) is None:
        return None
    if is_data_frame(node):
        return np.array(_load_index(group, path, node))
    return np.array(decode_strings(group.load_array(path)))


def _load_index(group: Group, path: str, node: Node) -> list[str]:
    if node.dtype.names:
        return decode_strings(group.load_array(path)[node.dtype.names[0]])
    return decode_strings(_load_column(group, f"{path}/{node.attrs['_index']}"))


def _load_column(group: Group, path: str) -> Array:
    """A plain, categorical or nullable column."""
    if (node := group.get_node(path)) is None or node.shape is not None:
        return group.load_array(path)
    if group.get_node(f"{path}/codes"):
        return np.take(group.load_array(f"{path}/categories"), group.load_array(f"{path}/codes"))
    values = group.load_array(f"{path}/values")
    return values & ~group.load_array(f"{path}/mask") if values.dtype == bool else values


def attach_genes(source: Source, genes: GeneTable, raw_genes: GeneTable | None = None) -> Source:
    """``source`` with genes as names and masks as column groups. ``raw_genes`` is for ``raw/X``."""
    table, schema = raw_genes or genes, source.info.schema
    if not table.names:
        return source
    if len(table.names) != schema.column_count:
        raise StreamPCAError(
            f"{source.info.label} has {schema.column_count:,} columns, but its var table has "
            f"{len(table.names):,} genes."
        )
    names, masks = _make_names_unique(table.names), table.masks
    if raw_genes:
        # Masks are usually computed after raw is saved, and so are only in the main table.
        main_names = np.array(_make_names_unique(genes.names))
        masks = {key: np.isin(names, main_names[mask]) for key, mask in genes.masks.items()} | masks
    groups = {key: np.flatnonzero(mask) for key, mask in masks.items()}
    return replace_info(source, schema=copy.replace(schema, names=names, column_groups=groups))


def attach_cells(source: Source, cell_count: int, load_names: Callable[[], Array | None]) -> Source:
    """``source`` with the sample axis "cell", whose names are loaded only on request."""

    def load_coordinates() -> dict[str, CoordinateArray]:
        names = load_names()
        return {} if names is None else {"cell": CoordinateArray(("cell",), names, {})}

    sample_axes = SampleAxes({"cell": cell_count}, load_coordinates)
    return replace_info(source, sample_axes=sample_axes)


def _make_names_unique(names: list[str]) -> tuple[str, ...]:
    """Duplicates get the suffixes -1, -2 and so on, as from ``var_names_make_unique``."""
    used_names, unique_names = set(names), []
    if len(used_names) == len(names):
        return tuple(names)
    suffixes: Counter[str] = Counter()
    for name in names:
        candidate = name
        while suffixes[name] and (candidate := f"{name}-{suffixes[name]}") in used_names:
            suffixes[name] += 1
        suffixes[name] += 1
        used_names.add(candidate)
        unique_names.append(candidate)
    return tuple(unique_names)
