"""One step of a model as a user states it in Pyomo, and as a MIP over a basis."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lpadp.basis import Basis
from lpadp.basis.terms import HINGE, POWER, Atom, Products, Term, factors_of
from lpadp.lp.encoding import ONE, Encoder, Form, combined
from lpadp.lp.mip import MixedProgram
from lpadp.mdp.model import Model
from lpadp.mdp.user_calls import errors_of, with_time
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import InputError, ModelError

Expression = Any
"""A number or a Pyomo expression."""
StepFunction = Callable[..., "Step"]
Terminal = Callable[[Sequence[Expression]], Expression]


def positive_part(expression: Expression) -> Expression:
    """max(expression, 0), for numbers and for Pyomo expressions."""
    return (expression + abs(expression)) / 2


@dataclass(frozen=True)
class Step:
    """A state, an action and what follows, in the variables of a Pyomo model.

    `state` and `action` are lists of expressions, or indexed variables, with integer values.
    `outcomes` has (probability, next_state, cost) triples, or rewards where the model has them.
    """

    state: Expression
    action: Expression
    outcomes: Iterable[tuple[Expression, Expression, Expression]]


def entries(vector: Expression) -> list[Expression]:
    """A list, an indexed Pyomo component or a lone expression, as a list."""
    if hasattr(vector, "is_indexed"):
        return list(vector.values()) if vector.is_indexed() else [vector]
    return list(vector) if isinstance(vector, Iterable) else [vector]


def stated(function: StepFunction, t: int, model: Model | None = None) -> tuple[Any, Step]:
    """The Pyomo model that `function` fills for period t, and its step, which must fit `model`."""
    import pyomo.environ as pyo

    block = pyo.ConcreteModel()
    with errors_of("the step function", ModelError):
        timed = with_time(function, 1)
        step = function(block) if timed is None else timed(block, t)
        if not isinstance(step, Step):
            raise ModelError(f"the step function must return an lpadp.Step, not {step!r}")
        triples = list(map(entries, step.outcomes))
    if any(len(triple) != 3 for triple in triples):
        raise ModelError("a step's outcomes must be (probability, next_state, cost)")
    outcomes = [(chance, entries(after), cost) for chance, after, cost in triples]
    step = Step(entries(step.state), entries(step.action), outcomes)
    if not (step.state and step.action and outcomes):
        raise ModelError("a step needs a state, an action and at least one outcome")
    if model and (len(step.state), len(step.action)) != (model.dimension, model.action_size):
        raise ModelError(
            f"the step's state and action have {len(step.state)} and {len(step.action)} "
            f"entries, but the model's have {model.dimension} and {model.action_size}"
        )
    if any(len(after) != len(step.state) for _, after, _ in outcomes):
        raise ModelError(f"every next state must have {len(step.state)} entries, like the state")
    if next(block.component_data_objects(pyo.Objective, active=True), None) is not None:
        raise ModelError("a step takes no objective: its costs belong in the outcomes")
    return block, step


@functools.lru_cache(maxsize=4096)
def _table(atoms: Term, levels: tuple[int, ...]) -> list[float]:
    on_first = tuple(atom._replace(coordinate=0) for atom in atoms)
    points = np.array(levels, np.int64).reshape(-1, 1)
    return Products.of([on_first]).features(points).ravel().tolist()


def _factor(encoder: Encoder, atoms: tuple[Atom, ...], level: Form) -> Form:
    """A product of atoms on one coordinate."""
    (_, kind, a, _), *others = atoms
    if not others and kind == POWER and a == 1:
        return level
    if not others and kind == HINGE:
        return encoder.positive_part(combined([(1, level), (-a, {ONE: 1.0})]))
    values, flags = zip(*encoder.levels(level), strict=True)
    return combined(zip(_table(atoms, tuple(map(round, values))), flags, strict=True))


def _feature(encoder: Encoder, term: Term, state: list[Form]) -> Form:
    product: Form = {ONE: 1.0}
    for atoms in factors_of(term):
        product = encoder.product(product, _factor(encoder, atoms, state[atoms[0].coordinate]))
    return product


class StepOptimum(NamedTuple):
    """A search's best point, if it found one, and a proved limit on the value of any."""

    point: IntArray | None
    """The state and the action, side by side."""
    value: float
    bound: float
    finished: bool


class StepProgram:
    """A step's constraints, with φ(x), E φ(x′) and the expected cost as linear forms.

    It is built once. A search changes only the objective, and may fix the state. `given_state`
    says that every search will fix it, so that φ(x) is a constant and can be left out.
    """

    def __init__(
        self, block: Any, step: Step, basis: Basis, terminal: Terminal | None, given_state: bool
    ) -> None:
        from lpadp.lp.from_pyomo import ExpressionReader

        reader = ExpressionReader(block)
        encoder, form = reader.encoder, reader.form
        state, action = list(map(form, step.state)), list(map(form, step.action))
        outcomes = [(form(p), list(map(form, x)), form(c)) for p, x, c in step.outcomes]
        outcomes = [outcome for outcome in outcomes if outcome[0]]
        if not np.isfinite([encoder.reach(entry) for entry in state + action]).all():
            raise ModelError("a step's state and action need finite bounds on their variables")
        cost = combined((1, encoder.product(chance, cost)) for chance, _, cost in outcomes)
        final = combined(
            (1, encoder.product(form(chance), form(terminal(after))))
            for chance, after, _ in step.outcomes
            if terminal is not None
        )
        closed = basis.closed_form(len(state))
        try:
            if closed is None:
                raise InputError("it is a Python function; use the built-in bases")
            here = [{} if given_state else _feature(encoder, term, state) for term in closed.terms]
            after = [
                combined(
                    (1, encoder.product(p, _feature(encoder, term, x))) for p, x, _ in outcomes
                )
                for term in closed.terms
            ]
        except InputError as error:
            raise type(error)(f"the basis {basis} cannot be put in a MIP: {error}") from None
        # Columns of their own let a search fix the state and the action by bounds alone.
        self._place = list(map(encoder.integer_copy, state + action))
        chosen = [{column: 1.0} for column in self._place[len(state) :]]
        self._forms = encoder.matrix([*chosen, *here, *after, cost, final]).T.tocsr()
        self._program = MixedProgram(encoder.description(), encoder.complete)

    def search(
        self, factors: ArrayLike = (), seconds: float = np.inf, fixed: IntArray | None = None
    ) -> StepOptimum | None:
        """Maximise factors · (action, φ(x), E φ(x′), cost, E terminal(x′)). None if infeasible.

        Factors left off the end are 0. `fixed` gives the state, or the state and the action.
        """
        padded, own = np.zeros(self._forms.shape[1]), self._program.description
        padded[: np.size(factors)] = factors
        coefficients, lower, upper = self._forms @ padded, own.lower.copy(), own.upper.copy()
        objective, constant = coefficients[:-1], float(coefficients[-1])
        if fixed is not None:
            columns = self._place[: len(fixed)]
            if (fixed < lower[columns]).any() or (fixed > upper[columns]).any():
                return None
            lower[columns] = upper[columns] = fixed
        self._program.set_bounds(lower, upper)
        found = self._program.solve(objective, seconds, constant)
        if found.status == "infeasible":
            return None
        if found.status == "unbounded":
            raise ModelError("a step's cost is unbounded; give its variables bounds")
        bound, finished = found.bound, found.status == "optimal"
        if found.values is None:
            return StepOptimum(None, -np.inf, bound, finished)
        point = found.values[self._place].astype(np.int64)
        return StepOptimum(point, float(objective @ found.values) + constant, bound, finished)


class StepPrograms:
    """The MIP of each period, built when it is first needed."""

    def __init__(
        self, step: StepFunction, terminal: Terminal | None, basis: Basis, given_state: bool = False
    ) -> None:
        if not callable(step) or not (terminal is None or callable(terminal)):
            raise InputError("step and terminal must be functions")
        self._step, self._terminal, self._given_state = step, terminal, given_state
        self.basis, self.is_timed = basis, with_time(step, 1) is not None
        self._built: dict[tuple[int, bool], StepProgram] = {}

    def __getstate__(self) -> dict[str, object]:
        """HiGHS cannot be pickled, so a copy builds its programs again."""
        return {**vars(self), "_built": {}}

    def at(self, model: Model, t: int) -> StepProgram:
        terminal = self._terminal if t + 1 == model.horizon else None
        key = t if self.is_timed else 0, terminal is not None
        if key not in self._built:
            block, step = stated(self._step, t, model)
            self._built[key] = StepProgram(block, step, self.basis, terminal, self._given_state)
        return self._built[key]

    def best_action(
        self,
        model: Model,
        weights: FloatArray,
        discount: float,
        state: IntArray,
        t: int,
        seconds: float = np.inf,
    ) -> IntArray | None:
        """The greedy action in a checked state, or None if time ran out."""
        factors = violation_factors(model, weights, discount, t)
        if (best := self.at(model, t).search(factors, seconds, state)) is None:
            raise no_action(model, state)
        return best.point[len(state) :] if best.point is not None and best.finished else None


def violation_factors(model: Model, weights: FloatArray, discount: float, t: int) -> FloatArray:
    """Those with which `StepProgram.search` maximises V(x) − discount × E V(x′) − cost."""
    is_last = t + 1 == model.horizon
    here = weights[t] if model.horizon else weights
    after = 0 * here if is_last else weights[t + 1] if model.horizon else weights
    payoffs = -1.0, -discount if is_last else 0.0
    factors = np.concatenate([np.zeros(model.action_size), here, -discount * after, payoffs])
    return np.asarray(model.sign * factors)


def no_action(model: Model, state: IntArray) -> ModelError:
    return ModelError(f"state {model.state_name(state)} has no action that meets the constraints")
