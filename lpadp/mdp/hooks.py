"""All that a model may offer beyond its dynamics. Each hook is optional."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lpadp.runtime.arrays import FloatArray, IntArray, States

if TYPE_CHECKING:
    import networkx

    from lpadp.alp.oracles.oracle import Oracle
    from lpadp.alp.suggestion import AlpSuggestion
    from lpadp.basis import Basis
    from lpadp.improvement.hints import Hints
    from lpadp.learning.exploration import Exploration
    from lpadp.lp.step import StepPrograms
    from lpadp.mdp.box import Box
    from lpadp.mdp.kinds.events import EventModel
    from lpadp.mdp.kinds.factored import FactoredModel
    from lpadp.mdp.kinds.sampled import SampledModel
    from lpadp.mdp.kinds.tabular import TabularMDP
    from lpadp.mdp.model import Model
    from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
    from lpadp.mdp.solution import Bound, Solution
    from lpadp.runtime.time_limits import Budget


class Hooks:
    """What a model may tell the methods. Each default says that it has nothing to offer."""

    def terminal(self, states: IntArray) -> FloatArray:
        """The value of each state at the horizon, in the user's sense."""
        return np.zeros(len(states))

    # Forms of the same model that some methods can use. A form has the model's own states,
    # actions and costs. It may be the model itself, or one that the model builds.

    def as_table(self) -> TabularMDP | None:
        """The model as a stored transition matrix, whose states and actions are 0, 1, 2, …"""
        return None

    def as_events(self) -> EventModel | None:
        """The model as events that each move the state by a fixed vector."""
        return None

    def as_factored(self) -> FactoredModel | None:
        """The model as coordinates that each move on their own, given a few others."""
        return None

    def as_simulator(self) -> SampledModel | None:
        """The model as a step that is given its noise, where no probabilities are known."""
        return None

    # What a family knows about solving itself.

    def heuristics(self) -> Mapping[str, AnyPolicy]:
        """The usual policies, by name. `solve` races them, and `compare` shows them."""
        return {}

    def priority(self, order: Sequence[str | int]) -> AnyPolicy | None:
        """The policy that serves in this order, which the command line calls "priority:a,b"."""
        return None

    def methods(self) -> Mapping[str, Callable[..., Solution]]:
        """The family's own methods by lower-case name. The first is the one that "auto" takes.

        Each is called as method(model, time_limit=, seed=, progress=, **options).
        """
        return {}

    def prove_bound(self, budget: Budget) -> Bound | None:
        """The best bound on the optimum that it can prove by the time limit or Ctrl-C.

        With no time limit, the effort is small and the result is the same in every run.
        """
        return None

    def suggest_alp(self) -> AlpSuggestion | None:
        """The basis, sampler and discount that suit its approximate LP."""
        return None

    def oracle(self) -> Oracle | None:
        """The search for violated rows that `solve_alp` uses when given no states, or "all"."""
        return None

    def programs(self, basis: Basis) -> StepPrograms | None:
        """The MIPs that choose a greedy action in a given state."""
        return None

    def greedy(self, value: ValueFunction, discount: float) -> Policy | None:
        """Where the actions cannot be listed: the policy that searches for the best one."""
        return None

    def suggest_improvement(self) -> Hints | None:
        """The bases and the tunable heuristic from which the search for a policy starts."""
        return None

    def suggest_store(self, post_decision: bool) -> Any:
        """Where a learning method should keep its values: a store, a basis or a regressor."""
        return None

    def suggest_exploration(self) -> Exploration | AnyPolicy | None:
        """How a learning method should choose actions while it learns."""
        return None

    def post_decision(self, states: States, actions: IntArray, t: int) -> States:
        """What each state (n, d) and action (n, k) leave, (n, p), before chance acts.

        The next state's distribution must depend on nothing else. The default keeps both whole.
        """
        return np.hstack([states, actions])

    def within(self, box: Box) -> Model | None:
        """Its own copy in a smaller box. Without one, `truncated` stops moves at the faces."""
        return None

    def smaller_copy(self, max_states: int) -> tuple[Model, str] | None:
        """For `validate`: a like model within so many states, and what it has: "3 machines"."""
        return None

    # How to draw it.

    def graph(self) -> networkx.Graph[Any] | None:
        """The network to draw. The page on reports lists the attributes that it may have."""
        return None

    def part_coordinates(self, part: int) -> Sequence[int]:
        """The coordinates that a part of the decision acts on. Its plot shows them first."""
        return ()


def offers(model: Hooks, hook: str) -> bool:
    """Whether a model has a hook of its own by this name, such as "prove_bound"."""
    own = getattr(model, hook)  # A user's subclass may keep data under the same name.
    return callable(own) and getattr(own, "__func__", own) is not getattr(Hooks, hook)
