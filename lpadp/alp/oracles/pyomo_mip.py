"""Searches for violated rows by a MIP that the user states in Pyomo: in any state, or in some."""

import numpy as np

from lpadp.alp.generation import TOLERANCE, Finding, RowFinder
from lpadp.alp.master import Master
from lpadp.alp.oracles.oracle import Answer, Oracle, Question
from lpadp.alp.scan import ListedStates
from lpadp.basis import Polynomial
from lpadp.lp.step import StepFunction, StepPrograms, Terminal, violation_factors
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import ModelError
from lpadp.runtime.threads import batches
from lpadp.runtime.time_limits import Budget, current_call

_STATES_AT_ONCE = 16


class PyomoOracle(Oracle):
    """`step(m)` or `step(m, t)` fills the empty Pyomo model `m`, and returns an `lpadp.Step`.

    The feasible points of `m` must cover every state that can be reached, with every available
    action, since the bound rests on that. `terminal(next_state)` restates the model's terminal
    value as an expression. Under total cost, the probabilities are 0 where an action ends the
    process, and `least_cost` is the least cost of any other step.
    """

    def __init__(
        self, step: StepFunction, terminal: Terminal | None = None, least_cost: float = 0.0
    ) -> None:
        self._step, self._terminal, self.least_cost = step, terminal, least_cost
        self._programs = StepPrograms(step, terminal, Polynomial(0))
        self._stated_in: object = None

    def smoothing_for(self, model: Model) -> float:
        """Under a horizon each round adds a row for every period, so less smoothing is needed."""
        return self.smoothing / 4 if model.horizon else self.smoothing

    def search(self, question: Question) -> Answer:
        model, value = question.model, question.value
        budget = Budget(question.seconds + 1e-9)
        if value.basis is not self._programs.basis or self._stated_in is not current_call():
            self._stated_in = current_call()
            self._programs = StepPrograms(self._step, self._terminal, value.basis)
        optima = []
        for t in range(model.horizon or 1):
            program = self._programs.at(model, t)
            factors = violation_factors(model, value.weights, question.discount, t)
            if (worst := program.search(factors, budget.remaining)) is None:
                raise ModelError(f"no state and action satisfy the step's constraints at t = {t}")
            optima.append(worst)
        points, values, bounds, finished = zip(*optima, strict=True)
        times = np.flatnonzero([point is not None for point in points])
        table = np.reshape([points[t] for t in times], (-1, model.dimension + model.action_size))
        states, actions = np.split(table.astype(np.int64), [model.dimension], axis=1)
        return Answer(states, actions, bounds, times, all(finished), np.take(values, times))


class MipScan(RowFinder):
    """The rows of listed states, whose actions cannot be listed.

    Each state costs a MIP, so a search resumes where the last ended, until it has enough.
    """

    def __init__(self, programs: StepPrograms, listed: ListedStates, budget: Budget) -> None:
        self._programs, self._budget = programs, budget
        self._places = listed.rng.permutation(sorted_distinct(listed.sample.labels())[0])

    def search(self, master: Master, variables: FloatArray, complete: bool) -> Finding:
        problem, weights = master.problem, master.problem.weights(variables)
        found = Finding([], True, -np.inf, -np.inf)
        for few in batches(len(self._places), _STATES_AT_ONCE):
            if not complete and sum(len(rows.costs) for rows in found.rows) >= problem.count:
                self._places = np.roll(self._places, -few.start, axis=0)
                return Finding(found.rows, complete=False)
            labels = []
            for place in self._places[few]:
                t, state, seconds = int(place[0]), place[1:], self._budget.remaining
                action = self._programs.best_action(
                    problem.model, weights, problem.discount, state, t, seconds
                )
                if action is None or self._budget.spent:
                    return Finding([], complete=False)
                labels.append(np.concatenate([place, action]))
            rows = problem.rebuild(np.array(labels))
            over, sizes = rows.violations(variables, master.typical_cost)
            found.violation = max(found.violation, float(over.max()))
            found.relative_violation = max(found.relative_violation, np.max(over / sizes))
            if (is_violated := over > TOLERANCE * sizes).any():
                found.rows.append(rows[is_violated])
        return found
