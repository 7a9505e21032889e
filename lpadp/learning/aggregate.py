"""An aggregate model that is simulated, never built."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpadp.aggregation.bins import even_bins
from lpadp.aggregation.lifted import lift
from lpadp.aggregation.options import Options, Pairs
from lpadp.aggregation.scheme import Scheme
from lpadp.learning.algebra import Matrix
from lpadp.learning.training import Snapshot
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.errors import InputError
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.sampled import SampledModel, States
from lpadp.simulation.policies import greedy
from lpadp.simulation.replications import Replications


class _Lottery:
    """Draws a column from rows of a sparse matrix of probabilities."""

    def __init__(self, matrix: Matrix) -> None:
        self._matrix, self._ends = matrix, np.cumsum(matrix.data)

    def draw(self, rows: IntArray, uniforms: FloatArray) -> IntArray:
        first, end = self._matrix.indptr[rows], self._matrix.indptr[rows + 1]
        entries = np.searchsorted(self._ends, self._ends[end - 1] - uniforms)
        return np.asarray(self._matrix.indices[entries.clip(first, end - 1)], np.int64)


class AggregateSimulator(SampledModel):
    """A step draws a member of the aggregate state, then its transition, then an aggregate state.

    An aggregate state has the actions that all its members have.
    """

    def __init__(self, model: Model, scheme: Scheme | None, seed: int) -> None:
        scheme = even_bins(model) if scheme is None else scheme
        if not isinstance(scheme, Scheme):
            raise InputError(f"scheme must be one such as Hard(labels), not {scheme!r}")
        if model.varies_with_time:
            raise InputError(
                f"{model.name} varies with time, so no one aggregate model fits it; try avi"
            )
        self.model, self.name = model, f"the aggregate of {model.name}"
        self.aggregation = aggregation = scheme.aggregate(model, generator(seed, "aggregation"))
        self.criterion, self.sense, self.action_shape = (
            model.criterion,
            model.sense,
            model.action_shape,
        )
        self.start, self.states = np.array([aggregation.start]), np.arange(aggregation.size)
        self._members = _Lottery(aggregation.disaggregation)
        pairs = Pairs.of(Options.of(model, aggregation.states))
        self._actions = pairs.actions
        self._shared = np.isfinite(aggregation.disaggregation @ pairs.costs(None))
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
        runs = Replications(self.model, lambda _: actions, rng, len(members), starts=members, t=t)
        runs.advance(t + 1)
        shares = _Lottery(self.aggregation.membership(runs.states))
        return shares.draw(np.arange(len(members)), noise[:, 2]), self.sign * runs.costs

    def terminal(self, states: States) -> FloatArray:
        return self.aggregation.average(self.model.terminal(self.aggregation.states))[states[:, 0]]

    def lifted(self, values: ValueFunction, discount: float) -> Snapshot:
        table = np.array([values(self.states, t) for t in range(1 + (self.horizon or 0))])
        value = lift(self.model, self.aggregation.membership, table, None)
        return Snapshot(value, greedy(self.model, value, discount))
