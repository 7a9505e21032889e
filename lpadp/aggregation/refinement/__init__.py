"""Aggregation that refines itself."""
