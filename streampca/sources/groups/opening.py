"""Choosing the convention by which an HDF5 or Zarr group is read."""

from streampca.sources.base import Source
from streampca.sources.formats import OpenRequest
from streampca.sources.groups.anndata import find_matrix
from streampca.sources.groups.base import Group
from streampca.sources.groups.cf import open_variable


def open_group(group: Group, request: OpenRequest) -> Source:
    """The requested matrix of AnnData or Cell Ranger, or else the requested CF variable."""
    return find_matrix(group, request) or open_variable(group, request)
