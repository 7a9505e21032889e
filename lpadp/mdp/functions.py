"""A model from two functions."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp import listed
from lpadp.mdp.arrays import FloatArray, IntArray, as_floats, as_integers
from lpadp.mdp.box import UNBOUNDED, Box
from lpadp.mdp.budget import working_seconds
from lpadp.mdp.calls import check_deadlines
from lpadp.mdp.compiled import Record
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, ModelError
from lpadp.mdp.frozen import refresh
from lpadp.mdp.lending import borrowed, machine_code
from lpadp.mdp.listers import Functions, UserFunction, takes_time
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.records import Fault
from lpadp.mdp.stated import StatedModel

_TIMED_STATES, _TIMING_SECONDS = 9, 0.05


def _plain(function: UserFunction) -> Any:
    return getattr(function, "py_func", function)


def _compiles(functions: Functions) -> bool:
    if not all(map(numba.extending.is_jitted, (functions.actions, functions.outcomes))):
        return False
    try:
        machine_code(functions)
    except numba.core.errors.NumbaError as error:
        warnings.warn(f"the model runs at Python speed, because: {error}", stacklevel=3)
        return False
    return True


def _declared_box(box: Box | ArrayLike, start: IntArray) -> Box:
    if isinstance(box, Box):
        box = [np.broadcast_to(end, np.shape(end) or start.shape) for end in (box.lower, box.upper)]
    ends = as_integers(box, "box")
    if ends.shape not in ((), start.shape, (2, len(start))):
        raise InputError(
            f"box must be the largest level of each of {len(start)} coordinates, or the "
            "least and the largest levels as two rows"
        )
    lower, upper = ends if ends.ndim == 2 else (np.minimum(start, 0), ends + 0 * start)
    if (start < lower).any() or (start > upper).any() or np.abs(ends).max() >= UNBOUNDED:
        raise InputError(f"box must be finite and hold the start, {tuple(start.tolist())}")
    return Box(lower, upper)


class MDP(StatedModel):
    """A model from `actions(state)` and `outcomes(state, action)`, over tuples of integers.

    `outcomes` gives (probability, next_state, cost) triples, or rewards with `sense="max"`.
    With a horizon, either function may take a last argument `t`, and `terminal(state)` gives
    the final value. Results are reused within one call of the library, and never in the next.
    When both are under `numba.njit`, nothing calls Python and all cores are used.
    `coordinate_names` name the entries of a state in decisions, tables and plots.
    `box` says that the model is finite: it is the largest level of each coordinate, counted
    from 0, or the least and the largest levels as two rows. No move may leave it.
    """

    def __init__(
        self,
        actions: UserFunction,
        outcomes: UserFunction,
        start: Sequence[int] | int,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        criterion: str | None = None,
        sense: str = "min",
        terminal: UserFunction | float = 0.0,
        name: str = "model",
        coordinate_names: Sequence[str] | None = None,
        box: Box | ArrayLike | None = None,
    ) -> None:
        if not (callable(actions) and callable(outcomes)):
            raise InputError("actions and outcomes must be functions")
        timed = takes_time(actions, 1), takes_time(outcomes, 2)
        super().__init__(name, sense, Criterion.of(discount, horizon, criterion), start, any(timed))
        self._terminal = terminal
        self._names = super().coordinate_names if coordinate_names is None else coordinate_names
        self._names = tuple(map(str, np.atleast_1d(self._names)))
        if not len(self._names) == len(set(map(str.casefold, self._names))) == self.dimension:
            raise InputError(f"coordinate_names must be {self.dimension} different names")
        refresh(actions, outcomes)
        self.action_shape = self._first_action_shape(actions, timed[0])
        self.limits = None if box is None else _declared_box(box, self.start)
        far = np.full(self.dimension, UNBOUNDED - 1)
        ends = self.limits or Box(-far, far)
        limits = tuple(ends.lower.tolist()), tuple(ends.upper.tolist())
        self._functions = Functions(
            actions, outcomes, *timed, self.dimension, self.action_size, self.sign, limits
        )
        self.parallel = _compiles(self._functions)

    @property
    def is_finite(self) -> bool:
        return self.limits is not None

    @property
    def coordinate_names(self) -> Sequence[str]:
        return self._names

    def _first_action_shape(self, actions: UserFunction, timed: bool) -> tuple[int, ...]:
        state = tuple(self.start.tolist())
        try:
            first = list(itertools.islice(_plain(actions)(state, *[0] * timed), 1))
        except Exception as error:
            raise ModelError(f"state {state}: {type(error).__name__}: {error}") from error
        if not first:
            raise ModelError(f"state {state} has no action")
        return tuple(np.shape(first[0])[:1])

    @contextlib.contextmanager
    def dynamics(self) -> Iterator[Record]:
        with borrowed(self._functions, self.parallel) as loan:
            try:
                yield loan.store
            except Fault:
                if loan.raised:
                    error = loan.raised.pop()
                    raise error from error.__cause__
                raise self._explain(loan.store) from None

    def seconds_per_state(self) -> float:
        """The median along a short random walk, which a busy machine hardly changes."""
        if self.parallel:
            return 0.0
        rng, state, taken = generator(0, "timing"), self.start, list[float]()
        with self.dynamics() as store:
            for t in range(min(_TIMED_STATES, self.horizon or _TIMED_STATES)):
                store.key[:], began = [*state, t], working_seconds()
                first = store.header[listed.STORED]
                count = max(self._functions.list_in_python(store), 0)
                taken.append(working_seconds() - began)
                targets = store.next_states[slice(*store.outcome_start[[first, first + count]])]
                targets = targets[Box(*store.limits).holds(targets)]
                if not len(targets) or sum(taken) > _TIMING_SECONDS:
                    break
                state = rng.choice(targets)
        return float(np.median(taken))

    def _explain(self, store: listed.Listed) -> ModelError:
        fault, option = store.header[[listed.FAULT, listed.FAULTY_OPTION]]
        place = self._functions.place(store.key.tolist())
        if fault == listed.RAISED:
            # Compiled code loses the error and its line, so repeat the call, in Python first.
            functions = self._functions
            plain = {key: _plain(getattr(functions, key)) for key in ("actions", "outcomes")}
            replace(functions, **plain).list_in_python(store)
            functions.list_in_python(store)
            return ModelError(f"{place}: the compiled functions raised an error")
        if fault == listed.NO_ACTION:
            return ModelError(f"{place} has no action")
        if fault == listed.NO_ROOM:
            return ModelError(
                f"{place} has more than {len(store.costs):,} actions "
                f"or {len(store.probabilities):,} outcomes"
            )
        outcomes = slice(*store.outcome_start[option : option + 2])
        chances, targets = store.probabilities[outcomes], store.next_states[outcomes]
        strays = targets[~Box(*store.limits).holds(targets) & (chances > 0)].tolist()
        lower, upper = self._functions.limits
        problem = {
            listed.REPEATED_ACTION: "the action is listed twice",
            listed.BAD_PROBABILITY: f"a probability is {chances.min(initial=np.inf):.10g}",
            listed.BAD_SUM: f"the probabilities sum to {chances.sum():.10g}, not 1",
            listed.OUTSIDE: f"the next state {tuple(next(iter(strays), ()))} is "
            + (f"outside the box from {lower} to {upper}" if self.limits else "too large"),
            listed.BAD_COST: f"the expected {self.payoff} is {self.sign * store.costs[option]}",
        }[fault]
        return ModelError(f"{place}, action {self.action_name(store.labels[option])}: {problem}")

    def terminal(self, states: IntArray) -> FloatArray:
        if not callable(self._terminal):
            return as_floats(np.full(len(states), self._terminal), "terminal values")
        refresh(self._terminal)
        distinct, inverse = np.unique(states, axis=0, return_inverse=True)
        values = np.empty(len(distinct))
        for row, state in enumerate(map(tuple, distinct.tolist())):
            check_deadlines()
            try:
                values[row] = as_floats(self._terminal(state), "its value").item()
            except Exception as error:
                raise ModelError(f"terminal({state}): {type(error).__name__}: {error}") from error
        return values[inverse.ravel()]

    def same_dynamics(self, other: Model) -> bool:
        return isinstance(other, MDP) and other._functions == self._functions
