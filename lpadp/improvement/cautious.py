"""A greedy policy that gives up its risky options in costly states.

A fitted value function is least accurate far from its sample, and a server that wrongly idles
there may never start again.
"""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from lpadp.improvement.hints import hints_for
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledPolicy, CompiledValue, Policy, ValueFunction
from lpadp.mdp.records import Dynamics, Rule
from lpadp.mdp.solution import Solution
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError
from lpadp.simulation.policies import discount_in, greedy, stand_in_discount


@record(Rule)
class _Cautious(NamedTuple):
    greedy: Record
    restricted: Record
    ceiling: float

    def enter(self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray) -> None:
        self.greedy.enter(dynamics, state, t, memory)

    def observe(self, dynamics: Dynamics, state: IntArray, memory: IntArray, outcome: int) -> bool:
        return bool(self.greedy.observe(dynamics, state, memory, outcome))

    def choose(
        self, dynamics: Dynamics, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        if self.ceiling > 0 and dynamics.state_cost(state) < self.ceiling:
            return int(self.greedy.choose(dynamics, state, t, memory, part))
        return int(self.greedy.choose(self.restricted, state, t, memory, part))


class CautiousPolicy:
    """Greedy, but where the state's own cost is `ceiling` or more, only within `restricted`."""

    saved_as = "policy/cautious"

    def __init__(
        self, model: Model, value: ValueFunction, discount: float, restricted: Model, ceiling: float
    ) -> None:
        self.model, self.value, self.discount, self.ceiling = model, value, discount, ceiling
        self._restricted = restricted

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        """Only the compiled form can switch between two models, so this one takes no risk."""
        return greedy(self._restricted, self.value, self.discount)(states, t)

    def stored(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "value": Given(self.value, "value"),
            "discount": stand_in_discount(self.model, self.discount),
            "ceiling": float(self.ceiling),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Policy:
        model, value = stored.model, stored.function("value", "value")
        restricted = hints_for(model).restricted
        if restricted is None or not isinstance(value, CompiledValue):
            raise InputError(f"{model.name} has no risky options to give up")
        return cautious(model, value, discount_in(stored), restricted, stored.number("ceiling"))

    def __repr__(self) -> str:
        return f"<greedy policy for {self.value}, restricted from a cost of {self.ceiling:.4g}>"


class _CompiledCautiousPolicy(CompiledPolicy, CautiousPolicy):
    saved_as = CautiousPolicy.saved_as

    def compiled(self) -> Record:
        rule = greedy(self.model, self.value, self.discount)
        assert isinstance(rule, CompiledPolicy)
        return _Cautious(rule.compiled(), _lasting(self._restricted), float(self.ceiling))


def _lasting(model: Model) -> Record | None:
    """The model's record, if it keeps nothing and so stays valid once it is given back."""
    with model.dynamics() as dynamics:
        # Outside kernels, a record lacks the methods that it takes from its protocol.
        return dynamics if hasattr(dynamics, "is_light") and dynamics.is_light() else None


def cautious(
    model: Model, value: ValueFunction, discount: float, restricted: Model, ceiling: float
) -> Policy:
    compiles = isinstance(value, CompiledValue) and _lasting(restricted) is not None
    kind = _CompiledCautiousPolicy if compiles else CautiousPolicy
    return kind(model, value, discount, restricted, ceiling)


def without_stalling(solution: Solution, discount: float) -> Policy:
    """A solution's greedy policy, less the options that its model says can stall it."""
    model = solution.model
    if (restricted := hints_for(model).restricted) is None:
        return solution.policy
    return cautious(model, solution.value, discount, restricted, 0.0)
