"""The state file format."""
