"""The only code that talks to HiGHS."""

from lpadp.lp.highs import LinearProgram, Outcome

__all__ = ["LinearProgram", "Outcome"]
