"""Methods that a family brings with it."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Bound, Solution
from lpadp.runtime.time_limits import Budget

Method = Callable[..., Solution]
"""Called as method(model, time_limit=, seed=, progress=, **options)."""


@runtime_checkable
class HasMethods(Protocol):
    def methods(self) -> Mapping[str, Method]:
        """The family's own methods by lower-case name. The first is the one that "auto" takes."""


def own_methods(model: Model) -> dict[str, Method]:
    return dict(model.methods()) if isinstance(model, HasMethods) else {}


@runtime_checkable
class ProvesBound(Protocol):
    def prove_bound(self, budget: Budget) -> Bound | None:
        """The best bound found by the time limit or Ctrl-C, or None if there is no proof.

        With no time limit, the effort is small and the result is the same in every run.
        """
