"""Rows with a known spectrum, for the solver tests."""

import numpy as np

WIDE_SOLVERS = ["gram", "krylov"]


def create_rows_with_spectrum(variances, n, p, offset=0.0, seed=0):
    """Create rows whose covariance has the eigenvalues ``variances``, up to rounding error."""
    rng, rank = np.random.default_rng(seed), len(variances)
    left_vectors = np.linalg.qr(np.c_[np.ones(n), rng.standard_normal((n, rank))])[0][:, 1:]
    right_vectors = np.linalg.qr(rng.standard_normal((p, rank)))[0]
    return (left_vectors * np.sqrt(n * np.asarray(variances))) @ right_vectors.T + offset


X = create_rows_with_spectrum(100 * 0.8 ** np.arange(70), 120, 700, 1e6)
