"""Paths and URLs, locks, atomic writes, retries and prefetching."""
