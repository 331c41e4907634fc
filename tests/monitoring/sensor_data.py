"""Correlated rows and a model of them, for the monitoring and cursor tests."""

import numpy as np

import streampca as sp


def create_sensor_rows(n, seed=0, p=10):
    """Create n rows of p noisy linear combinations of three latent factors."""
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(3, p))
    return rng.normal(size=(n, 3)) @ mixing + 0.1 * rng.normal(size=(n, p)) + 50


def list_outliers(report):
    """Return the row index and the top contributing feature of each outlier, sorted."""
    return sorted((outlier.row, outlier.blame[0].feature) for outlier in report.rows)


TRAINING_ROWS = create_sensor_rows(2000)
MODEL = sp.pca(TRAINING_ROWS, 3)
