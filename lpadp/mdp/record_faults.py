"""Hold a family's records to their protocols, which kernels trust without a check."""

from typing import NamedTuple

import numpy as np

from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.model import Model
from lpadp.mdp.policy import CompiledPolicy, as_actions
from lpadp.mdp.records import NONE, Dynamics, Values, copy_state, find_option, write_option
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record, inlined, kernel, record
from lpadp.runtime.errors import InputError, ModelError

_FAULTS = (
    "",
    "a probability is negative, or not a number",
    "an outcome leads out of the box",
    "`move` must return the change in `state_cost`",
    "`rise` must return the value of the state that `move` gives, less `here`",
    "a cost is not finite",
    "an earlier option has the same label; is `action_shape` set?",
    "no option is available in one part of the decision",
    "the probabilities add up to more than 1",
    "the model's `parts` differs from its record's",
)
_CHANCE, _BOX, _MOVE, _RISE, _COST, _LABEL, _STUCK, _SUM, _PARTS = range(1, len(_FAULTS))
_LABELLED_STATES = 100
"""Comparing labels takes time in the square of the options."""


@record(Values)
class _Probe(NamedTuple):
    """A linear value function, with what it takes to try an outcome."""

    slopes: FloatArray
    lower: IntArray
    upper: IntArray
    after: IntArray
    action: IntArray

    def at(self, state: IntArray, t: int) -> float:
        total = 0.0
        for axis in range(len(state)):
            total += self.slopes[axis] * state[axis]
        return total

    def shift(self, state: IntArray, t: int, coordinates: IndexArray, deltas: IntArray) -> float:
        total = 0.0
        for entry in range(len(deltas)):
            total += self.slopes[coordinates[entry]] * deltas[entry]
        return total


@inlined
def _differ(before: float, change: float, after: float) -> bool:
    return not abs(before + change - after) <= 1e-9 * (1 + abs(before) + abs(after))


@inlined
def _try_outcomes(
    dynamics: Dynamics, probe: Record, state: IntArray, t: int, span: tuple[int, int]
) -> tuple[int, float]:
    """The first fault, or 0 and the sum of the probabilities."""
    total, after, here = 0.0, probe.after, probe.at(state, t)
    for outcome in range(span[0], span[1]):
        chance = dynamics.chance(state, outcome)
        if chance == 0:
            continue
        if not chance > 0:
            return _CHANCE, total
        copy_state(state, after)
        change = dynamics.move(after, outcome)
        for axis in range(len(after)):
            if not probe.lower[axis] <= after[axis] <= probe.upper[axis]:
                return _BOX, total
        if _differ(dynamics.state_cost(state), change, dynamics.state_cost(after)):
            return _MOVE, total
        if _differ(here, dynamics.rise(probe, state, t + 1, here, outcome), probe.at(after, t)):
            return _RISE, total
        total += chance
    return 0, total


@kernel
def _first_fault(
    dynamics: Dynamics, probe: _Probe, states: IntArray, t: int, parts: int
) -> tuple[int, int, int]:
    """The fault or 0, with its state's row and its option or NONE."""
    for row in range(len(states)):
        state = states[row]
        dynamics.open(state, t)
        if dynamics.parts() != parts:
            return _PARTS, row, NONE
        if not np.isfinite(dynamics.state_cost(state)):
            return _COST, row, NONE
        fault, total = _try_outcomes(dynamics, probe, state, t, dynamics.background())
        if fault:
            return fault, row, NONE
        for part in range(parts):
            most = -1.0
            first, end = dynamics.options(state, part)
            for option in range(first, end):
                if not dynamics.available(state, option):
                    continue
                fault, chance = _try_outcomes(dynamics, probe, state, t, dynamics.outcomes(option))
                if fault or not np.isfinite(dynamics.option_cost(option)):
                    return fault if fault else _COST, row, option
                if row < _LABELLED_STATES:
                    write_option(dynamics, state, part, option, probe.action)
                    if find_option(dynamics, state, part, probe.action) != option:
                        return _LABEL, row, option
                most = max(most, chance)
            if most < 0:
                return _STUCK, row, NONE
            total += most
        if total > 1 + 1e-5:
            return _SUM, row, NONE
    return 0, 0, NONE


def check_records(model: Model, states: IntArray, t: int = 0) -> None:
    """Raise a ModelError if the dynamics or a compiled heuristic break the rules in a state."""
    far = np.full(model.dimension, UNBOUNDED)
    box = model.box or Box(-far, far)
    after, action = np.zeros_like(far), np.zeros(model.action_size, np.int64)
    probe = _Probe(np.sqrt(np.arange(len(far)) + 2), box.lower, box.upper, after, action)
    with model.dynamics() as dynamics:
        fault, row, option = _first_fault(dynamics, probe, states, t, model.parts)
    if fault:
        place = model.state_name(states[row]) + ("" if option == NONE else f", option {option}")
        raise ModelError(f"{model.name}, state {place}: {_FAULTS[fault]}")
    for name, policy in model.heuristics().items():
        if isinstance(policy, CompiledPolicy) and not policy.remembers:
            try:
                as_actions(model, states, policy(states, t), t)
            except InputError as error:
                raise ModelError(f"the heuristic {name!r}: {error}") from None
