"""Proved lower bounds on the average cost. docs/queueing-bounds.md has the arguments."""
