"""Bounds from several sources, merged into one solution and checked against its policies."""

from collections.abc import Iterable
from dataclasses import replace

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Bound, Solution
from lpadp.simulation.estimate import Estimate

_HALF_WIDTHS = 2.0
"""A tight bound lies outside one half-width of an optimal policy's figure in one run of 40."""
_ROUNDING = 1e-6


def with_tightest(solution: Solution, sources: Iterable[Bound | Solution]) -> Solution:
    """With the first of the tightest bounds, its own included, and the name of that proof."""
    sign = solution.model.sign
    for source in sources:
        value = source.value if isinstance(source, Bound) else source.bound
        if value is not None and (solution.bound is None or sign * value > sign * solution.bound):
            solution = replace(solution, bound=value, proof=source.proof)
    return solution


def is_refuted(model: Model, bound: float | None, estimates: Iterable[Estimate]) -> bool:
    """Whether some policy's own figure beats the bound, beyond noise.

    Then a premise of the proof has failed, and the bound must not be shown.
    """
    return bound is not None and any(
        model.sign * (bound - each.mean) > _HALF_WIDTHS * each.half_width + _ROUNDING * abs(bound)
        for each in estimates
        if each.converged and each.stable
    )


def checked_against(solution: Solution, estimates: Iterable[Estimate]) -> Solution:
    """The solution, without its bound if these figures for policies of its model refute it."""
    # Under a budget, the bound does not speak of policies that overspend.
    if solution.prices is not None or not is_refuted(solution.model, solution.bound, estimates):
        return solution
    doubt = "its bound is withheld, because a policy measured better; please report this model"
    return replace(solution, bound=None, proof=None, notes=(*solution.notes, doubt))
