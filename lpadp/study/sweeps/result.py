"""Moved to `points`."""

from lpadp.study.sweeps.points import Sweep, values_text

__all__ = ["Sweep", "values_text"]
