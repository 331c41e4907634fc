"""Resolving the ``sample_dims`` option to the axes of an array."""

from streampca.errors import StreamPCAError
from streampca.formatting import format_list


def resolve_sample_axes(
    sample_dims: tuple[str | int, ...], ndim: int, dims: tuple[str, ...] | None, label: str
) -> tuple[int, ...]:
    """``dims`` holds the names of the array's axes, if it has any."""
    axes = tuple(_resolve_axis(dim, ndim, dims, label) for dim in sample_dims)
    if len({*axes}) < len(axes):
        raise StreamPCAError(
            f"sample_dims={sample_dims!r} names a dimension of {label} more than once. "
            "List each dimension once."
        )
    return axes


def _resolve_axis(dim: str | int, ndim: int, dims: tuple[str, ...] | None, label: str) -> int:
    if isinstance(dim, str):
        if dims and dim in dims:
            return dims.index(dim)
        known = f"are {format_list(dims, 12)}" if dims else "have no names; pass axis indices"
        raise StreamPCAError(
            f"sample_dims includes {dim!r}, but the dimensions of {label} {known}."
        )
    if not -ndim <= dim < ndim:
        raise StreamPCAError(
            f"sample_dims includes axis {dim}, but {label} has only {ndim} dimensions. "
            f"Pass an axis from {-ndim} to {ndim - 1}."
        )
    return dim % ndim
