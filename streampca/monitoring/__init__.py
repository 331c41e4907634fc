"""Outlier detection, control limits and drift between models."""
