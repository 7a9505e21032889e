"""Readers of instance files."""
