"""The search for the most violated row, as a MIP that the user states in Pyomo."""

import time

import numpy as np

from lpadp.alp.search import Answer, Oracle, Question
from lpadp.basis import Basis
from lpadp.lp.step import StepFunction, StepProgram, Terminal, stated
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.errors import InputError, ModelError
from lpadp.mdp.listers import takes_time
from lpadp.mdp.model import Model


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
        if not callable(step) or not (terminal is None or callable(terminal)):
            raise InputError("a PyomoOracle's step and terminal must be functions")
        self._step, self._terminal, self.least_cost = step, terminal, least_cost
        self._is_timed = takes_time(step, 1)
        self._basis: Basis | None = None
        self._programs: dict[tuple[int, bool], StepProgram] = {}

    def program(self, model: Model, basis: Basis, t: int) -> StepProgram:
        """The MIP of period t, which is kept for as long as the basis stays the same."""
        if basis is not self._basis:
            self._basis, self._programs = basis, {}
        terminal = self._terminal if t + 1 == model.horizon else None
        key = t * self._is_timed, terminal is not None
        if key not in self._programs:
            block, step = stated(self._step, t)
            if (len(step.state), len(step.action)) != (model.dimension, model.action_size):
                raise ModelError(
                    f"the step's state and action have {len(step.state)} and {len(step.action)} "
                    f"entries, but the model's have {model.dimension} and {model.action_size}"
                )
            self._programs[key] = StepProgram(block, step, basis, terminal)
        return self._programs[key]

    def search(self, question: Question) -> Answer:
        model, value = question.model, question.value
        deadline = time.perf_counter() + question.seconds
        points, times, claimed, proved, finished = [], [], [], [], True
        for t in range(model.horizon or 1):
            factors = violation_factors(model, value.weights, question.discount, t)
            program = self.program(model, value.basis, t)
            worst = program.search(factors, max(deadline - time.perf_counter(), 0.0))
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


def violation_factors(model: Model, weights: FloatArray, discount: float, t: int) -> FloatArray:
    """What `StepProgram.search` needs to maximise a row's violation in period t."""
    is_last = t + 1 == model.horizon
    here = weights[t] if model.horizon else weights
    after = 0 * here if is_last else weights[t + 1] if model.horizon else weights
    return model.sign * np.concatenate([here, -discount * after, [-1.0, -discount * is_last]])
