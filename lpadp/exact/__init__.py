"""Exact dynamic programming."""
