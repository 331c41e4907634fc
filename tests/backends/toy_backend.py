"""A minimal `Backend`, written with nothing but NumPy."""

from contextlib import nullcontext

import numpy as np

from streampca.backends.base import BlockPlan


class ToyBackend:
    def transfer(self, rows):
        return nullcontext(np.asarray(rows, np.float64))

    def allocate_zeros(self, shape):
        return np.zeros(shape)

    def plan_block(self, rows, *, weighted, diagonal):
        return BlockPlan()

    def add_scatter(self, sums, block, center, weights, *, single, check_cancelled):
        (scatter_lower, residual_sum), centered = sums, block - center
        weighted = centered if weights is None else centered * weights[:, np.newaxis]
        residual_sum += weighted.sum(axis=0)
        is_diagonal = scatter_lower.ndim == 1
        scatter_lower += (weighted * centered).sum(axis=0) if is_diagonal else weighted.T @ centered

    def project(self, block, center, matrix, out):
        centered = np.where(center.masked, 0, block - center.origin)
        if center.fill is not None:
            centered = np.where(np.isnan(centered), center.fill, centered)
        out[...] = scores = (centered - center.offset) @ matrix
        return bool(np.isfinite(scores).all())

    def solve_eigenproblem(self, scatter_lower, count, *, max_rank, single):
        values, vectors = np.linalg.eigh(scatter_lower, "L")
        values, vectors = values[::-1][:count].clip(0), vectors.T[::-1][:count]
        signs = np.sign(vectors[np.arange(count), np.abs(vectors).argmax(axis=1)])
        return values * (np.arange(count) < max_rank), vectors * signs[:, np.newaxis]
