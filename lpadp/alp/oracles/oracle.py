"""Violated rows found by a search over all states and actions, in place of a list."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.generation import Finding, RowFinder
from lpadp.alp.master import Master
from lpadp.alp.rows import Sample, period_slices
from lpadp.basis import Basis
from lpadp.basis.value import LinearValue, StagedValue
from lpadp.mdp.model import Model
from lpadp.mdp.policy import as_actions
from lpadp.runtime.arrays import FloatArray, as_integers, as_rows
from lpadp.runtime.errors import ModelError
from lpadp.runtime.time_limits import Budget

_CLAIM_TOLERANCE, _PROOF_TOLERANCE = 1e-4, 1e-6
"""How far an oracle may be from the model, as shares of the size of a row's terms."""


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
    """The weight of the past in the running mean of the LP's solutions, which is searched first."""
    least_cost: float = 0.0
    """Under total cost: a proved least cost of a step outside the absorbing states."""

    @abstractmethod
    def search(self, question: Question) -> Answer:
        """The states and actions whose rows are most violated."""

    def smoothing_for(self, model: Model) -> float:
        return self.smoothing

    def mean_features(self, basis: Basis) -> FloatArray | None:
        """Each column's mean under the oracle's own relevance. None means the start state."""
        return None


@dataclass
class OracleSearch(RowFinder):
    """An oracle as a source of rows. Its answers are checked against the model."""

    oracle: Oracle
    budget: Budget
    smoothing: float = 0.0

    def search(self, master: Master, variables: FloatArray, complete: bool) -> Finding:
        problem, model = master.problem, master.problem.model
        value, gain = problem.value(variables), problem.gain(variables)
        question = Question(model, value, problem.discount, self.budget.remaining, gain)
        answer = self.oracle.search(question)
        pairs, finding = _pairs_in(answer, model), Finding([], answer.finished)
        largest = np.full(problem.periods, -np.inf)
        if answer.proved is not None:
            largest[:] = np.asarray(answer.proved, np.float64) + gain
        if len(pairs):
            finding.rows.append(rows := problem.rows_of(pairs))
            over, sizes = rows.violations(variables, master.typical_cost)
            finding.relative_violation = np.max(over / sizes)
            if answer.claimed is not None:
                claimed = np.asarray(answer.claimed, np.float64) + gain
                errors = np.abs(claimed - over) / (_CLAIM_TOLERANCE * sizes)
                _check(model, pairs, errors, "finds a violation of", claimed, over)
            if answer.proved is not None:
                limits = largest[pairs.times]
                errors = (over - limits) / (_PROOF_TOLERANCE * sizes)
                _check(model, pairs, errors, "proves a violation of at most", limits, over)
            np.maximum.at(largest, pairs.times, over)
        finding.violation = float(largest.max())
        if answer.proved is not None:
            finding.bound = problem.bound(variables, largest, self.oracle.least_cost)
        return finding


def _pairs_in(answer: Answer, model: Model) -> Sample:
    """The answer's states and actions, which must be the model's."""
    states = model.as_states(answer.states)
    actions = as_rows(answer.actions, "an oracle's actions", model.action_size)
    given = 0 if answer.times is None else as_integers(answer.times, "an oracle's times")
    times = np.broadcast_to(given, len(states))
    for t, piece in period_slices(times, max(len(times), 1)):
        as_actions(model, states[piece], actions[piece], model.as_time(t))
    return Sample(times, states, actions)


def _check(
    model: Model, pairs: Sample, errors: FloatArray, claim: str, said: FloatArray, true: FloatArray
) -> None:
    """Name the pair with the largest error, if that is over 1."""
    if errors[row := np.argmax(errors)] > 1:
        assert pairs.actions is not None
        raise ModelError(
            f"the oracle disagrees with the model at state {model.state_name(pairs.states[row])}, "
            f"action {model.action_name(pairs.actions[row])}, t = {pairs.times[row]}: it {claim} "
            f"{said[row]:.7g} where the model has {true[row]:.7g}"
        )
