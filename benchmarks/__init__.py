"""Time, memory and error compared with peer libraries. Run ``python -m benchmarks --help``."""
