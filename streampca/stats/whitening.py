"""Whitening matrices, which map rows to uncorrelated coordinates of unit variance."""

from typing import Literal, get_args

import numpy as np

from streampca.array_types import BoolArray, FloatArray
from streampca.errors import StreamPCAError

type WhiteningMethod = Literal["zca", "pca", "cholesky"]


def validate_whitening_method(method: object) -> None:
    if method not in get_args(WhiteningMethod.__value__):
        raise StreamPCAError(f'method must be "zca", "pca" or "cholesky", not {method!r}.')


def find_resolved_directions(
    variances: FloatArray, directions: FloatArray, rounding_variances: FloatArray
) -> BoolArray:
    """Return which rows of ``directions`` have more variance than the input's rounding gives."""
    bounds: FloatArray = np.einsum("ij,ij,j->i", directions, directions, rounding_variances)
    return variances > bounds


def compute_whitening_matrix(
    variances: FloatArray, components: FloatArray, method: WhiteningMethod
) -> FloatArray:
    """Build the matrix from all eigenpairs. A direction of variance 0 is mapped to 0.

    The methods differ only by a rotation (Kessy, Lewin and Strimmer, 2018).
    """
    rank = len(kept := np.flatnonzero(variances))
    scaled = components[kept] / np.sqrt(variances[kept, np.newaxis])
    if method == "zca":
        symmetric = components[kept].T @ scaled
        whitening: FloatArray = (symmetric + symmetric.T) / 2
        return whitening
    matrix = np.zeros_like(components)
    if method == "pca":
        matrix[kept] = scaled
    elif rank:
        # A QL decomposition, which unlike a Cholesky factorization accepts any rank.
        columns = np.flatnonzero(scaled.any(axis=0))[::-1]
        upper = np.linalg.qr(scaled[::-1, columns], mode="r")
        signs = np.where(upper.diagonal() < 0, -1, 1)
        matrix[np.ix_(columns[:rank], columns)] = upper * signs[:, np.newaxis]
    return matrix
