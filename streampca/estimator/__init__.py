"""The scikit-learn estimator interface."""

from streampca.estimator.streaming_pca import StreamingPCA

__all__ = ["StreamingPCA"]
