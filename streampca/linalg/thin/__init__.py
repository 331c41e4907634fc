"""Compiled products of rows in memory with a few vectors."""
