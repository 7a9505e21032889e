"""Bounds from several sources, merged into one solution."""

from collections.abc import Iterable
from dataclasses import replace

from lpadp.mdp.bound import Bound
from lpadp.mdp.solution import Solution


def with_tightest(solution: Solution, sources: Iterable[Bound | Solution]) -> Solution:
    """With the first of the tightest bounds, its own included, and the name of that proof."""
    sign = solution.model.sign
    for source in sources:
        value = source.value if isinstance(source, Bound) else source.bound
        if value is not None and (solution.bound is None or sign * value > sign * solution.bound):
            solution = replace(solution, bound=value, proof=source.proof)
    return solution
