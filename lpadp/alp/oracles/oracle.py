"""Violated rows found by a search over all states and actions, in place of a list."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.generation import Finding, proved_bound
from lpadp.alp.rows import BellmanRows, runs_of
from lpadp.basis import Basis
from lpadp.basis.value import LinearValue, StagedValue
from lpadp.mdp.model import Model
from lpadp.mdp.policy import as_actions
from lpadp.runtime.arrays import FloatArray, as_integers, as_rows
from lpadp.runtime.errors import ModelError
from lpadp.runtime.time_limits import Budget


@dataclass(frozen=True)
class Question:
    """Where is V_t(x) − discount × E V_t+1(x′) − cost(x, a) largest?

    For rewards, where is it least? `value` is in the user's sense, and has `basis` and `weights`.
    The discount is 1 under average cost, whose g does not change the answer.
    """

    model: Model
    value: LinearValue | StagedValue
    discount: float
    seconds: float
    """The time that is left, which may be infinite or 0."""
    gain: float = 0.0
    """The g, as a cost. A row is violated by the figure that is searched, plus this."""


@dataclass(frozen=True)
class Answer:
    """The worst states (n, d) and actions that a search found, with their times if any."""

    states: ArrayLike
    actions: ArrayLike
    proved: ArrayLike | None
    """A proved upper bound on the largest value, or for rewards on minus the least. With a horizon,
    one for each period. None if the search is a heuristic: then no bound is claimed."""
    times: ArrayLike | None = None
    finished: bool = True
    """False if time ran out before the search could tell that these are the worst."""
    claimed: ArrayLike | None = None
    """The search's own figure for each, in the sense of `proved`, to be checked on the model."""


class Oracle(ABC):
    """A search for the most violated row."""

    smoothing: float = 0.7
    least_cost: float = 0.0
    """Under total cost: a proved least cost of a step outside the absorbing states."""

    @abstractmethod
    def search(self, question: Question) -> Answer: ...

    def smoothing_for(self, model: Model) -> float:
        return self.smoothing

    def mean_features(self, basis: Basis) -> FloatArray | None:
        """Each column's mean under the oracle's own relevance. None means the start state."""
        return None


class Search:
    """An oracle as a source of rows."""

    def __init__(self, problem: BellmanRows, oracle: Oracle, budget: Budget) -> None:
        self._problem, self._oracle, self._budget = problem, oracle, budget
        self.smoothing = oracle.smoothing_for(problem.model)

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        problem, model = self._problem, self._problem.model
        value = problem.value(variables)
        answer = self._oracle.search(
            Question(
                model, value, problem.discount, self._budget.remaining, problem.gain(variables)
            )
        )
        states = model.as_states(answer.states)
        actions = as_rows(answer.actions, "an oracle's actions", model.action_size)
        given = 0 if answer.times is None else as_integers(answer.times, "an oracle's times")
        times = np.broadcast_to(given, len(states))
        rows, seen, relative = None, np.full(problem.periods, -np.inf), 0.0
        if len(states):
            for t, piece in runs_of(times, len(times)):
                as_actions(model, states[piece], actions[piece], model.as_time(t))
            rows = problem.build(times, states, actions)
            over = rows.matrix @ variables - rows.costs
            sizes = abs(rows.matrix) @ np.abs(variables) + np.abs(rows.costs) + typical_cost
            relative = float((over / sizes).max())
            np.maximum.at(seen, times, over)
            if answer.claimed is not None:
                claimed = np.asarray(answer.claimed, np.float64) + problem.gain(variables)
                row = np.argmax(np.abs(claimed - over) / sizes)
                if abs(claimed[row] - over[row]) > 1e-4 * sizes[row]:
                    raise ModelError(
                        f"the oracle disagrees with the model at state "
                        f"{model.state_name(states[row])}, action "
                        f"{model.action_name(actions[row])}, t = {times[row]}: it finds a "
                        f"violation of {claimed[row]:.7g} where the model has {over[row]:.7g}"
                    )
        if answer.proved is None:
            return Finding(rows, answer.finished, float(seen.max()), relative)
        proved = np.broadcast_to(np.asarray(answer.proved, np.float64), problem.periods)
        proved = proved + problem.gain(variables)
        if rows is not None and (over - proved[times] > 1e-6 * sizes).any():
            row = np.argmax((over - proved[times]) / sizes)
            raise ModelError(
                f"the oracle disagrees with the model: it proves that no row is violated by more "
                f"than {proved[times[row]]:.7g}, but state {model.state_name(states[row])} with "
                f"action {model.action_name(actions[row])} is violated by {over[row]:.7g}"
            )
        violations = np.maximum(proved, seen)
        bound = proved_bound(problem, variables, violations, self._oracle.least_cost)
        return Finding(rows, answer.finished, float(violations.max()), relative, bound)
