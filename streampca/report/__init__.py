"""Presentation of results: plots, the HTML report and matrix export."""
