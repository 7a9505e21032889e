"""A model whose actions are the feasible points of a Pyomo block, and its greedy policy."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.oracles.pyomo_mip import PyomoOracle
from lpadp.alp.solve import solve_alp
from lpadp.alp.suggestion import AlpSuggestion
from lpadp.basis import Basis, PiecewiseLinear, Polynomial
from lpadp.basis.base import basis_in
from lpadp.basis.value import LinearValue, StagedValue
from lpadp.lp.step import StepFunction, StepPrograms, Terminal, no_action, stated
from lpadp.mdp.box import Box
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.function_cache import Consequences, filled_store
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.solution import Method
from lpadp.mdp.state_index import sorted_distinct
from lpadp.mdp.storing import Given, Stored
from lpadp.mdp.transitions import SUM_TOLERANCE
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, as_floats, as_integers
from lpadp.runtime.compiled import Record
from lpadp.runtime.errors import InputError, ModelError, checked_sense
from lpadp.runtime.time_limits import current_call
from lpadp.simulation.policies import discount_in, stand_in_discount
from lpadp.simulation.samplers import Walks

if TYPE_CHECKING:
    from lpadp.lp.from_pyomo import BatchStep

_PIECES = 3
_MOST_REMEMBERED = 1_000_000


class MipPolicy:
    """Takes an action that is best for cost + discount × E value(next state), and remembers it."""

    saved_as = "policy/mip"

    def __init__(
        self, model: Model, programs: StepPrograms, weights: FloatArray, discount: float
    ) -> None:
        self.model, self._programs, self._weights = model, programs, weights
        self.discount = discount
        self._remembered: dict[tuple[int, bytes], IntArray | None] = {}

    def _decide(self, state: IntArray, t: int) -> IntArray | None:
        key = t if self.model.horizon else 0, state.tobytes()
        if key not in self._remembered:
            if len(self._remembered) == _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = self._programs.best_action(
                self.model, self._weights, self.discount, state, t
            )
        return self._remembered[key]

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        batch, t = self.model.as_states(states), self.model.as_time(t)
        actions = np.array([self._decide(state, t) for state in batch], np.int64)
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


class PyomoMDP(Model):
    """A model from `step(m)`, which fills the empty Pyomo model `m` and returns an `lpadp.Step`.

    The step's state and action are integer variables with bounds, its outcomes are expressions
    in those, and the constraints of `m` say which actions a state has. With a horizon, `step` may
    take a last argument `t`, and `terminal(state)` must work on numbers and on expressions.
    """

    box: Box
    lists_actions = False
    parallel = False

    def __init__(
        self,
        step: StepFunction,
        start: Sequence[int] | int,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        sense: str = "min",
        terminal: Terminal | None = None,
        name: str = "model",
    ) -> None:
        self.name, self.sense = name, checked_sense(sense)
        self._step, self._terminal = step, terminal
        self.criterion = Criterion.of(discount, horizon, criterion)
        self.varies_with_time = self.programs(Polynomial(0)).is_timed
        self.check_criterion()
        first = stated(step, 0)[1]
        self.start = np.atleast_1d(as_integers(start, "start")).copy()
        if self.start.shape != (size := len(first.state),):
            raise InputError(f"start must have {size} entries, like the step's state")
        self.action_shape = (len(first.action),)
        self._state_afresh()

    def refresh(self) -> None:
        if current_call() not in (None, self._stated_in):
            self._state_afresh()

    def _state_afresh(self) -> None:
        self._plain, size = self.programs(Polynomial(0)), self.dimension
        self._batches: dict[int, BatchStep] = {}
        periods = range(self.horizon or 1) if self.varies_with_time else [0]
        self.box = Box(
            np.min([self._batch(t).lower[:size] for t in periods], axis=0),
            np.max([self._batch(t).upper[:size] for t in periods], axis=0),
        )
        start_only = self.as_states(self.start[None])
        self.consequences(start_only, self.random_actions(start_only, np.random.default_rng(0)))
        self._stated_in: object = current_call()

    def check_criterion(self) -> None:
        if self.varies_with_time and self.horizon is None:
            raise ModelError("a step that takes the time t needs a horizon")
        if self.criterion.kind == "total":
            raise ModelError("a PyomoMDP needs a discount, a horizon or the average criterion")

    def _batch(self, t: int) -> "BatchStep":
        from lpadp.lp.from_pyomo import BatchStep

        if (t := t if self.varies_with_time else 0) not in self._batches:
            self._plain.at(self, t)  # It refuses what a MIP cannot state.
            self._batches[t] = BatchStep(*stated(self._step, t))
        return self._batches[t]

    def consequences(self, states: IntArray, actions: IntArray, t: int = 0) -> Consequences:
        """Whether each state allows its action, and the cost and outcomes if so."""
        batch, points = self._batch(t), np.hstack([states, actions])
        available = batch.allows(points)
        if batch.has_helpers:
            program = self._plain.at(self, t)
            available[available] = [bool(program.search(fixed=x)) for x in points[available]]
        chances, after, payoffs = batch.outcomes(points)
        totals, whole = chances.sum(axis=1), np.rint(after).astype(np.int64)
        strays = (
            (np.abs(after - whole) > 1e-9) | (whole < self.box.lower) | (whole > self.box.upper)
        )
        for broken, problem in (
            ((chances < -1e-12).any(axis=1), "a probability is negative"),
            (np.abs(totals - 1) > SUM_TOLERANCE, "the probabilities do not sum to 1"),
            (
                (strays.any(axis=2) & (chances > 0)).any(axis=1),
                "a next state is fractional, or outside the bounds of the state's variables",
            ),
        ):
            if (broken & available).any():
                row = np.argmax(broken & available)
                place = self.state_name(states[row]), self.action_name(actions[row])
                raise ModelError(f"state {place[0]}, action {place[1]}: {problem}")
        chances = np.maximum(chances, 0) / np.where(available, totals, 1.0)[:, None]
        return Consequences(available, self.sign * (chances * payoffs).sum(axis=1), chances, whole)

    def allows(self, states: IntArray, actions: IntArray, t: int) -> BoolArray:
        pairs, numbers = sorted_distinct(np.hstack([states, actions]))
        states, actions = np.hsplit(pairs, [self.dimension])
        return self.consequences(states, actions, t).available[numbers]

    def dynamics_for(
        self, states: IntArray, actions: IntArray, t: int
    ) -> AbstractContextManager[Record]:
        pairs = sorted_distinct(np.hstack([states, actions]))[0]
        states, actions = np.hsplit(pairs, [self.dimension])
        return nullcontext(filled_store(states, actions, self.consequences(states, actions, t)))

    def random_actions(self, states: IntArray, rng: np.random.Generator, t: int = 0) -> IntArray:
        """The furthest actions in random directions."""
        program, size = self._plain.at(self, t), self.action_size
        actions = np.empty((len(states), size), np.int64)
        for row, state in enumerate(states):
            if (best := program.search(rng.standard_normal(size), fixed=state)) is None:
                raise no_action(self, state)
            actions[row] = np.asarray(best.point)[len(state) :]
        return actions

    def programs(self, basis: Basis) -> StepPrograms:
        """The MIPs that choose an action in a given state."""
        return StepPrograms(self._step, self._terminal, basis, given_state=True)

    def greedy(self, value: ValueFunction, discount: float) -> Policy:
        """The policy that solves a MIP for each state, on a weighted sum of basis functions."""
        if not isinstance(value, StagedValue if self.horizon else LinearValue):
            other = "" if self.horizon else " or one from lpadp.basis.linear_value"
            raise InputError(
                f"{self.name} decides by MIP, which needs the value function of an approximate LP"
                + other
            )
        assert isinstance(value, StagedValue | LinearValue)
        return MipPolicy(self, self.programs(value.basis), value.weights, discount)

    def terminal(self, states: IntArray) -> FloatArray:
        if self._terminal is None:
            return np.zeros(len(states))
        return as_floats([self._terminal(state) for state in states.tolist()], "terminal values")

    def methods(self) -> dict[str, Method]:
        """The one that needs no list of actions."""
        return {"alp": solve_alp}

    def oracle(self) -> PyomoOracle:
        return PyomoOracle(self._step, self._terminal)

    def suggest_alp(self) -> AlpSuggestion:
        """A sum of piecewise-linear functions of one coordinate, which keeps the MIPs small."""
        basis: Basis = Polynomial(1)
        for coordinate, ends in enumerate(zip(self.box.lower, self.box.upper, strict=True)):
            knots = np.unique(np.rint(np.linspace(*ends, _PIECES + 1)))[1:-1]
            basis += PiecewiseLinear(knots, [coordinate])
        return AlpSuggestion(basis, Walks())

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, PyomoMDP) and other._step is self._step
