"""What a family may tell the improvement methods. All of it is optional."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lpadp.basis import Basis
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.arrays import FloatArray


@dataclass(frozen=True)
class Tunable:
    """A heuristic with real parameters, where to start them, and a first step for each."""

    name: str
    """What the solution calls it."""
    policy: Callable[[FloatArray], AnyPolicy]
    """Makes the policy from its parameters. It may raise an `InputError` to refuse them."""
    start: FloatArray
    steps: FloatArray


@dataclass(frozen=True)
class Hints:
    """What a model's `suggest_improvement` tells the search for a policy."""

    bases: Sequence[Basis] = ()
    """Ever richer bases. The first should be quick to simulate with."""
    restricted: Model | None = None
    """The same model, less the options that can stall it. An event model keeps their numbers."""
    tunable: Tunable | None = None
    """The heuristic that `direct_search` tunes by default."""


def hints_for(model: Model) -> Hints:
    return model.suggest_improvement() or Hints()
