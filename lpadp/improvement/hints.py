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
    policy: Callable[[FloatArray], AnyPolicy]
    start: FloatArray
    steps: FloatArray


@dataclass(frozen=True)
class Hints:
    bases: Sequence[Basis] = ()
    """Ever richer bases. The first should be quick to simulate with."""
    restricted: Model | None = None
    """The same model, less the options that can stall it. An event model keeps their numbers."""
    tunable: Tunable | None = None


def hints_for(model: Model) -> Hints:
    return model.suggest_improvement() or Hints()
