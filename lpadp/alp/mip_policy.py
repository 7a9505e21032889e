"""Greedy decisions by MIP: as a policy, and as the search for violated rows at sampled states."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.generation import TOLERANCE, Finding
from lpadp.alp.rows import BellmanRows, Rows
from lpadp.alp.scan import ListedStates
from lpadp.basis.base import basis_in
from lpadp.lp.step import StepPrograms
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import sorted_distinct
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, ModelError
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import discount_in, stand_in_discount

_MOST_REMEMBERED = 1_000_000
_STATES_AT_ONCE = 16


def no_action(model: Model, state: IntArray) -> ModelError:
    return ModelError(f"state {model.state_name(state)} has no action that meets the constraints")


class MipPolicy:
    """Takes an action that is best for cost + discount × E value(next state), and remembers it."""

    saved_as = "policy/mip"

    def __init__(
        self, model: Model, programs: StepPrograms, weights: FloatArray, discount: float
    ) -> None:
        self.model, self._programs, self._weights = model, programs, weights
        self.discount = discount
        self._remembered: dict[tuple[int, bytes], IntArray] = {}

    def decide(self, state: IntArray, t: int, seconds: float = math.inf) -> IntArray | None:
        """The action in a checked state, or None if time ran out."""
        model = self.model
        key = t if model.horizon else 0, state.tobytes()
        if key not in self._remembered:
            best = self._programs.most_violated(
                model, self._weights, self.discount, t, seconds, state
            )
            if best is None:
                raise no_action(model, state)
            if best.point is None or not best.finished:
                return None
            if len(self._remembered) == _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = best.point[len(state) :]
        return self._remembered[key]

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        batch, t = self.model.as_states(states), self.model.as_time(t)
        actions = np.array([self.decide(state, t) for state in batch], np.int64)
        return self.model.for_user(actions)

    def stored(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "basis": Given(self._programs.basis, "function"),
            "weights": self._weights,
            "discount": stand_in_discount(self.model, self.discount),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, basis = stored.model, basis_in(stored, "basis")
        form = basis.closed_form(model.dimension)
        if form is None or (programs := model.programs(basis)) is None:
            raise InputError(f"{model.name} cannot decide by MIP on {basis}")
        shape = [model.horizon, len(form.terms)] if model.horizon else [len(form.terms)]
        weights = stored.floats("weights", shape)
        return cls(model, programs, weights, discount_in(stored))

    def __repr__(self) -> str:
        return f"<greedy policy by MIP on {self._programs.basis}>"


class MipScan:
    """Each state costs a MIP, so a search resumes where the last ended, until it has enough."""

    smoothing = 0.0

    def __init__(self, problem: BellmanRows, listed: ListedStates, budget: Budget) -> None:
        self._problem, self._budget = problem, budget
        programs = problem.model.programs(problem.basis)
        assert programs is not None
        self._programs = programs
        places = np.column_stack([listed.sample.times, listed.sample.states])
        self._places = listed.rng.permutation(sorted_distinct(places)[0])

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        problem, model = self._problem, self._problem.model
        policy = MipPolicy(model, self._programs, problem.weights(variables), problem.discount)
        found: list[Rows] = []
        largest = relative = -math.inf
        for first in range(0, len(self._places), _STATES_AT_ONCE):
            if not complete and sum(len(rows.costs) for rows in found) >= problem.count:
                self._places = np.roll(self._places, -first, axis=0)
                return Finding(Rows.joined(found), complete=False)
            labels = []
            for place in self._places[first : first + _STATES_AT_ONCE]:
                action = policy.decide(place[1:], int(place[0]), self._budget.remaining)
                if action is None or self._budget.spent:
                    return Finding(None, complete=False)
                labels.append(np.concatenate([place, action]))
            rows = problem.rebuild(np.array(labels))
            over, shares = rows.violations(variables, typical_cost)
            largest, relative = max(largest, over.max()), max(relative, shares.max())
            if shares.max() > TOLERANCE:
                found.append(rows[shares > TOLERANCE])
        return Finding(Rows.joined(found) if found else None, True, float(largest), float(relative))
