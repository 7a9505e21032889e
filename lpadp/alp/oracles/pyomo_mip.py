"""The search for the most violated row, as a MIP that the user states in Pyomo."""

import time

import numpy as np

from lpadp.alp.oracles.oracle import Answer, Oracle, Question
from lpadp.basis import Polynomial
from lpadp.lp.step import StepFunction, StepPrograms, Terminal
from lpadp.mdp.model import Model
from lpadp.runtime.errors import ModelError
from lpadp.runtime.time_limits import current_call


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
        deadline = time.perf_counter() + question.seconds
        if value.basis is not self._programs.basis or self._stated_in is not current_call():
            self._stated_in = current_call()
            self._programs = StepPrograms(self._step, self._terminal, value.basis)
        points, times, claimed, proved, finished = [], [], [], [], True
        for t in range(model.horizon or 1):
            self._programs.at(model, t)  # Building it takes some of the time.
            seconds = max(deadline - time.perf_counter(), 0.0)
            worst = self._programs.most_violated(
                model, value.weights, question.discount, t, seconds
            )
            if worst is None:
                raise ModelError(f"no state and action satisfy the step's constraints at t = {t}")
            proved.append(worst.bound)
            finished &= worst.finished
            if worst.point is not None:
                points.append(worst.point)
                times.append(t)
                claimed.append(worst.value)
        table = np.array(points, np.int64).reshape(-1, model.dimension + model.action_size)
        states, actions = np.split(table, [model.dimension], axis=1)
        return Answer(states, actions, proved, np.array(times, np.int64), finished, claimed)
