"""An aggregate model that is simulated, never built."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.aggregation.lifted import lift
from lpadp.aggregation.refinement.knots import grid_over, on_valid_states
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme
from lpadp.learning.stores import Matrix
from lpadp.learning.task import Task
from lpadp.learning.training import Snapshot
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.model import Model
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.state_index import sorted_distinct
from lpadp.mdp.transitions import all_actions
from lpadp.runtime.arrays import FloatArray, IntArray, States
from lpadp.runtime.errors import InputError
from lpadp.runtime.memory import require_memory
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import greedy
from lpadp.simulation.replications import Replications
from lpadp.simulation.scenarios import wander

_NODES = 200
_CALLS_PER_NODE = 400
_WANDERED_STEPS = 8_192
_WANDERING_SHARE = 0.04


class _RowSampler:
    """Draws a column from rows of a sparse matrix of probabilities."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._ends = matrix, np.cumsum(matrix.data)

    def draw(self, rows: IntArray, uniforms: FloatArray) -> IntArray:
        first, end = self._matrix.indptr[rows], self._matrix.indptr[rows + 1]
        entries = np.searchsorted(self._ends, self._ends[end - 1] - uniforms)
        return np.asarray(self._matrix.indices[entries.clip(first, end - 1)], np.int64)


def _default_grid(model: SampledModel, task: Task, rng: np.random.Generator) -> Aggregation:
    """Over the states that can be reached, with no more nodes than can be learned in the time."""
    pacing = task.pacing
    calls = task.budget.limit / pacing.call_seconds if pacing.is_active else np.inf
    steps = min(_WANDERING_SHARE * calls, _WANDERED_STEPS)
    visited = wander(model, steps, rng, Budget(None)).visited
    size = min(max(calls / _CALLS_PER_NODE, 2), _NODES)
    grid = grid_over(visited, visited, size, np.ones(model.dimension)).aggregate(model, rng)
    one_draw = copy.copy(model)
    one_draw.weighted_draws = [(model.noise(rng, 1, 0), np.ones(1))]
    return replace(on_valid_states(replace(grid, model=one_draw), visited), model=model)


def _offered(model: Model, states: States) -> tuple[IntArray, FloatArray]:
    """The distinct actions, and a table by state and action that is infinite where one lacks."""
    owners, offered = all_actions(model, states)
    actions, columns = sorted_distinct(offered)
    what = f"a table of {len(states):,} states by {len(actions):,} actions"
    require_memory(8 * len(states) * len(actions), what, "use fewer aggregate states or members")
    table = np.full((len(states), len(actions)), np.inf)
    table[owners, columns] = 0.0
    return actions, table


class AggregateSimulator(SampledModel):
    """A step draws a member of the aggregate state, then its transition, then an aggregate state.

    An aggregate state has the actions that all its members have.
    """

    samples = 1  # It takes no expectation.

    def __init__(self, task: Task, scheme: Scheme | None) -> None:
        model, rng = task.model, generator(task.seed, "aggregation")
        if scheme is not None and not isinstance(scheme, Scheme):
            raise InputError(f"scheme must be one such as Hard(labels), not {scheme!r}")
        if model.varies_with_time:
            raise InputError(
                f"{model.name} varies with time, so no one aggregate model fits it; try avi"
            )
        self.model, self.name = model, f"the aggregate of {model.name}"
        if scheme is not None:
            aggregation = scheme.aggregate(model, rng)
        else:
            simulator = task.pacing.original.as_simulator()
            assert simulator is not None, "only a simulator has real-valued states"
            aggregation = _default_grid(simulator, task, rng)
        self.aggregation, self.action_shape = aggregation, model.action_shape
        self.criterion, self.sense = model.criterion, model.sense
        self.start, self.states = np.array([aggregation.start]), np.arange(aggregation.size)
        self._members = _RowSampler(aggregation.disaggregation)
        self._actions, costs = _offered(model, aggregation.states)
        self._shared = np.isfinite(aggregation.disaggregation @ costs)
        if not (usable := self._shared.any(axis=1)).all():
            raise InputError(
                f"the members of {aggregation.name(usable.argmin().item())} share no action"
            )

    def menu(self, states: States, t: int) -> tuple[IntArray, IntArray]:
        shared = self._shared[states[:, 0]]
        return shared.sum(axis=1), self._actions[np.nonzero(shared)[1]]

    def noise(self, rng: np.random.Generator, count: int, t: int) -> NDArray[Any]:
        return rng.random((count, 3))

    def step(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        members = self.aggregation.states[self._members.draw(states[:, 0], noise[:, 0])]
        rng = np.random.default_rng(int(noise[0, 1] * 2**53))
        paths = Replications(self.model, lambda _: actions, rng, len(members), starts=members, t=t)
        paths.advance(t + 1)
        shares = _RowSampler(self.aggregation.membership(paths.states))
        return shares.draw(np.arange(len(members)), noise[:, 2]), self.sign * paths.costs

    def advance(
        self, states: States, actions: IntArray, noise: NDArray[Any], t: int
    ) -> tuple[States, FloatArray]:
        """In one piece, as a step's random numbers belong to its whole batch."""
        return self._checked_step(states, actions, noise, t)

    def terminal(self, states: States) -> FloatArray:
        return self.aggregation.average(self.model.terminal(self.aggregation.states))[states[:, 0]]

    def lifted(self, values: ValueFunction, discount: float) -> Snapshot:
        table = np.array([values(self.states, t) for t in range(1 + (self.horizon or 0))])
        value = lift(self.model, self.aggregation.membership, table, None)
        return Snapshot(value, greedy(self.model, value, discount))
