"""AnnData, in HDF5, in Zarr or in memory, and Cell Ranger's matrices. Cells are the samples."""

import copy
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from streampca.errors import IncompleteError, StreamPCAError
from streampca.formatting import format_list
from streampca.sources.arrays.axes import Axes, check_samples_are_rows
from streampca.sources.base import Source
from streampca.sources.capabilities import replace_info
from streampca.sources.formats import OpenRequest, is_instance
from streampca.sources.groups.annotations import (
    GeneTable,
    attach_cells,
    attach_genes,
    is_data_frame,
    load_cell_names,
    load_gene_table,
)
from streampca.sources.groups.base import Group, Node, decode_strings
from streampca.sources.sparse.stored import Components, create_csc_source, create_csr_source


def find_matrix(group: Group, request: OpenRequest) -> Source | None:
    """The requested matrix, or None if it is not AnnData's, Cell Ranger's or a sparse one."""
    root = group.get_node("")
    if root and _get_sparse_format(root):
        return _open_matrix(group, "", root, request)
    is_declared = root and root.attrs.get("encoding-type") == "anndata"
    if is_declared or (group.get_node("obs") and is_data_frame(group.get_node("var"))):
        return _open_anndata(group, request)
    if (request.variable or "matrix") == "matrix" and group.get_node("matrix/barcodes"):
        return _open_cell_ranger(group, request)
    path = (request.variable or request.default_variable or "").strip("/")
    node = group.get_node(path) if path else None
    return _open_matrix(group, path, node, request) if node and _get_sparse_format(node) else None


def _get_sparse_format(node: Node) -> str | None:
    encoding = node.attrs.get("encoding-type") or node.attrs.get("h5sparse_format")
    sparse_format = str(encoding).removesuffix("_matrix")
    return sparse_format if sparse_format in ("csr", "csc") else None


def _list_candidate_paths(request: OpenRequest) -> list[str]:
    """The paths that the requested name can refer to, in order of precedence."""
    name = (request.variable or request.default_variable or "X").strip("/")
    if name in ("raw", "raw/X", "raw.X"):
        return ["raw/X", "raw.X"]
    return [name] if name == "X" else [f"layers/{name}", f"obsm/{name}", name]


def _is_matrix_path(path: str) -> bool:
    return path in ("X", "raw/X", "raw.X") or posixpath.dirname(path) in ("layers", "obsm")


def _create_unknown_matrix_error(
    label: str, request: OpenRequest, matrices: Iterable[str]
) -> StreamPCAError:
    name, paths = request.variable or request.default_variable or "X", sorted(matrices)
    known = (
        f"Set variable= to one of {format_list(paths, 12)}." if paths else "It has no layer or raw."
    )
    return StreamPCAError(f"{label} has no matrix named {name!r}. {known}")


def _open_anndata(group: Group, request: OpenRequest) -> Source:
    for path in (candidates := _list_candidate_paths(request)):
        node = group.get_node(path)
        # An X of None is written to Zarr as a scalar.
        if node is None or not (node.shape or (node.shape is None and _get_sparse_format(node))):
            continue
        source = _open_matrix(group, path, node, request)
        if _is_matrix_path(path) and not path.startswith("obsm/"):
            raw_genes = (
                load_gene_table(group, path[:-1] + "var") if path.startswith("raw") else None
            )
            source = attach_genes(source, load_gene_table(group, "var"), raw_genes)
        return attach_cells(source, source.info.row_count, partial(load_cell_names, group, "obs"))
    paths = {path.removesuffix("/indptr") for path in group.list_arrays()} - {*candidates}
    raise _create_unknown_matrix_error(group.label, request, filter(_is_matrix_path, paths))


def _open_matrix(group: Group, path: str, node: Node, request: OpenRequest) -> Source:
    check_samples_are_rows(request.sample_dims, group.label)
    if node.shape is not None:
        return group.open_source(path, Axes.from_shape(node.shape, None, group.label))
    row_count, column_count = map(int, node.attrs.get("shape", node.attrs.get("h5sparse_shape")))
    return _open_sparse(group, path, (row_count, column_count), _get_sparse_format(node) == "csr")


def _open_sparse(group: Group, path: str, shape: tuple[int, int], is_csr: bool) -> Source:
    label, components = f"{group.label}/{path}".rstrip("/"), []
    for name in Components._fields:
        component_path = f"{path}/{name}".lstrip("/")
        if (node := group.get_node(component_path)) is None or not node.shape:
            raise IncompleteError(
                f"{label} is corrupt or still being written: it has no {name} array."
            )
        components.append(group.open_source(component_path, Axes(node.shape), is_component=True))
    create_source = create_csr_source if is_csr else create_csc_source
    return create_source(Components(*components), shape, label)


def _open_cell_ranger(group: Group, request: OpenRequest) -> Source:
    """Its matrix is genes by cells in CSC format, which is cells by genes in CSR format."""
    check_samples_are_rows(request.sample_dims, group.label)
    gene_count, cell_count = map(int, group.load_array("matrix/shape"))
    source = _open_sparse(group, "matrix", (cell_count, gene_count), is_csr=True)
    feature_types = np.array(decode_strings(group.load_array("matrix/features/feature_type")))
    masks = {name: feature_types == name for name in set(feature_types.tolist())}
    names = decode_strings(group.load_array("matrix/features/name"))
    source = attach_genes(source, GeneTable(names, masks))
    if len(masks) > 1 and (is_gene := masks.get("Gene Expression")) is not None:
        # Antibody and guide counts are on other scales, and scanpy excludes them too.
        schema = source.info.schema
        features = schema.get_numeric_features()
        excluded = features.take(np.flatnonzero(~is_gene)).names or ()
        genes = copy.replace(features.take(np.flatnonzero(is_gene)), left_out=excluded)
        source = replace_info(source, schema=copy.replace(schema, default_features=genes))
    return attach_cells(source, cell_count, partial(load_cell_names, group, "matrix/barcodes"))


def _list_matrix_getters(adata: Any) -> dict[str, Callable[[], Any]]:
    """Getters, because a view or a backed object creates each matrix when it is accessed."""
    getters: dict[str, Callable[[], Any]] = {"X": lambda: adata.X}
    if adata.raw is not None:
        getters["raw/X"] = lambda: adata.raw.X
    for name in ("layers", "obsm"):
        members = getattr(adata, name)
        getters |= {
            f"{name}/{key}": partial(members.get, key) for key in members if key is not None
        }
    return getters


def open_object(data: Any, label: str, request: OpenRequest) -> list[Source]:
    """An AnnData object, or one of its backed sparse datasets."""
    assert request.open_member
    check_samples_are_rows(request.sample_dims, label)
    if not is_instance(data, "anndata", "AnnData"):
        return request.open_member(data.group, None)
    getters, matrix = _list_matrix_getters(data), None
    if path := next((path for path in _list_candidate_paths(request) if path in getters), ""):
        with suppress(KeyError):  # Raised by a backed object with no X.
            matrix = getters[path]()
    if matrix is None:
        raise _create_unknown_matrix_error(label, request, getters.keys() - {path})
    (source,) = request.open_member(matrix, f"{path} of {label}")
    if not path.startswith("obsm/"):
        raw_genes = GeneTable.from_frame(data.raw.var) if path == "raw/X" else None
        source = attach_genes(source, GeneTable.from_frame(data.var), raw_genes)
    return [attach_cells(source, data.n_obs, lambda: data.obs_names.to_numpy(str))]
