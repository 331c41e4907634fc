"""The general-purpose implementations of `PassTask`."""
