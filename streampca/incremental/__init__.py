"""Updating a saved state, and cursors, over sources that grow."""
