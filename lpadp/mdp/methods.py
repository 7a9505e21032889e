"""Methods that a family brings with it."""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Solution

Method = Callable[..., Solution]
"""Called as method(model, time_limit=, seed=, progress=, **options)."""


@runtime_checkable
class HasMethods(Protocol):
    def methods(self) -> Mapping[str, Method]:
        """The family's own methods by lower-case name. The first is the one that "auto" takes."""


def own_methods(model: Model) -> dict[str, Method]:
    return dict(model.methods()) if isinstance(model, HasMethods) else {}
