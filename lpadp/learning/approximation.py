"""A value function in training, around the states before or after the decision."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from lpadp.alp.suggestion import suggestion_for
from lpadp.basis import Basis, Polynomial, linear_value
from lpadp.learning.beliefs import Regressor
from lpadp.learning.exploration import GREEDY, Exploration, OptionBatch, epsilon_greedy
from lpadp.learning.stores import Linear, StepSize, Store, Table
from lpadp.learning.task import Settings, Task, Walk
from lpadp.learning.training import Snapshot
from lpadp.mdp.hooks import offers
from lpadp.mdp.model import Model, require_model
from lpadp.mdp.policy import AnyPolicy, ValueFunction
from lpadp.mdp.storing import Given, Stored
from lpadp.mdp.transitions import LISTED_STATES
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray, States, as_points
from lpadp.runtime.errors import InputError
from lpadp.runtime.threads import batches
from lpadp.simulation.policies import discount_in, greedy, stand_in_discount

_USUAL = epsilon_greedy()


def as_store(given: Any) -> Store:
    """A store, from a store, a basis, or an object with `fit` and `predict`."""
    if isinstance(given, Store):
        return copy.deepcopy(given)
    if isinstance(given, Basis) or (callable(given) and not hasattr(given, "fit")):
        return Linear(given)
    return copy.deepcopy(Regressor(given))


def store_for(model: Model, given: Any, post_decision: bool, step: StepSize | None = None) -> Store:
    """The given store, the model's own, or a table with this step if the model is tabular."""
    if given is not None:
        return as_store(given)
    if (own := model.suggest_store(post_decision)) is not None:
        return as_store(own)
    if model.is_numbered:
        return Table(step)
    return Linear(Polynomial(2) if post_decision else suggestion_for(model).basis)


def exploration_for(
    model: Model, given: Exploration | AnyPolicy | None, usual: Exploration | None = None
) -> Exploration | AnyPolicy:
    """The given rule or policy, the model's own, or the usual one, which is ε-greedy."""
    return given or model.suggest_exploration() or usual or _USUAL


class Move(NamedTuple):
    """One step of n paths. A *point* is where the value of what follows it is stored."""

    t: int
    points: States | None
    """The states, or the previous post-decision states, of which the first step has none."""
    costs: FloatArray
    carry: FloatArray
    """The weight of what follows: the discount, or 0 where the path has ended."""
    next_points: States
    next_states: States
    best: FloatArray
    """The least estimated cost of any action, which stands in where the path `explored`."""
    explored: BoolArray
    revised: Callable[[], tuple[FloatArray, BoolArray]] | None = None
    """`best` and `explored` by the stores as they are when it is called."""


def moves_under(task: Task, policy: AnyPolicy) -> list[Move]:
    """A batch of paths under the policy to evaluate."""
    walk, moves, never = Walk(task, policy), [], np.zeros(task.paths, np.bool_)
    while not walk.over:
        t, states = walk.t, walk.states
        costs, carry = walk.step()
        moves.append(Move(t, states, costs, carry, walk.states, walk.states, costs, never))
    return moves


class Approximation:
    """One store, or one for each period. Figures here are costs to be minimised."""

    saved_as = "value/learned"
    saved_methods: ClassVar = {
        "value": "_value",
        "post-decision value": "_post_value",
        "best action": "_best_action",
        "best value": "_best_value",
    }

    def __init__(self, task: Task, store: Store, post_decision: bool = False) -> None:
        model = task.model
        if post_decision and not (offers(model, "post_decision") and model.parts == 1):
            raise InputError(f"{model.name} has no post-decision states")
        self.task, self.model, self.post_decision = task, model, post_decision
        periods = 1 if model.horizon is None else model.horizon + post_decision
        self.stores = [copy.deepcopy(store) for _ in range(periods)]

    @classmethod
    def begun(
        cls,
        model: Model,
        store: Any,
        settings: Settings,
        post_decision: bool = False,
        step: StepSize | None = None,
    ) -> Self:
        """On the store that `store_for` gives, with a task that suits it."""
        require_model(model)
        first = store_for(model, store, post_decision, step)
        return cls(Task(model, settings, not isinstance(first, Table)), first, post_decision)

    def store(self, t: int) -> Store:
        return self.stores[t if self.model.horizon else 0]

    def at(self, points: States, t: int) -> FloatArray:
        if t == self.model.horizon and not self.post_decision:
            return self.terminal(points)
        return self.model.sign * self.store(t)(points)

    def terminal(self, states: States) -> FloatArray:
        values = self.model.sign * self.model.terminal(states)
        self.task.allow(values)
        return values

    def update(self, points: States | None, t: int, targets: FloatArray) -> None:
        self.task.check(targets)
        if points is not None:
            self.store(t).update(points, self.model.sign * targets)

    def _left(self, states: States, actions: IntArray, t: int) -> States:
        return as_points(self.model.post_decision(states, actions, t), "post-decision states")

    def _offered(self, options: OptionBatch) -> States:
        owners, labels = options.owners[options.decided], options.listed.labels[options.decided]
        return self._left(options.states[owners], labels, options.t)

    def scores(self, options: OptionBatch, left: States | None = None) -> FloatArray:
        """Each option's share in cost + discount × E value. `left` is what each one leaves."""
        later, t = np.zeros(len(options.listed.costs)), options.t + 1
        if self.post_decision:
            later[options.decided] = self.at(self._offered(options) if left is None else left, t)
        else:
            here, later = options.drift(lambda states: self.at(states, t))
            later[~options.decided] += here
        return options.listed.costs + self.task.discount * later

    def spreads(self, options: OptionBatch) -> FloatArray:
        spreads, t = np.zeros(len(options.listed.costs)), options.t + 1
        if self.post_decision:
            spreads[options.decided] = self.store(t).spread(self._offered(options))
        elif t != self.model.horizon:
            spreads += options.listed.matrix() @ self.store(t).spread(options.listed.next_states)
        return spreads

    def moves(self, exploration: Exploration | AnyPolicy) -> Iterator[Move]:
        """A batch of paths. Each decision uses the stores as they are at that moment.

        A fit to the states of one policy says nothing of the others, and its slopes there mislead.
        So where a task `explores_widely`, the first paths are random, and ε falls from there.
        """
        task, rule = self.task, exploration if isinstance(exploration, Exploration) else GREEDY
        walk = Walk(task, None if isinstance(exploration, Exploration) else exploration)
        if is_wide := task.explores_widely and rule is _USUAL:
            rule = epsilon_greedy(max(task.iteration**-0.5, _USUAL.epsilon))
        points = None if self.post_decision else walk.states
        while not walk.over:
            t, states = walk.t, walk.states
            options = OptionBatch(self.model, states, t)
            left = self._offered(options) if self.post_decision else None
            scores = self.scores(options, left)
            if not task.steps:
                task.allow(scores)
            preferred, least = options.best(scores)
            spreads = self.spreads(options) if rule.bonus else None
            drawn = None if rule == GREEDY else options.choose(scores, rule, task.rng, spreads)
            costs, carry = walk.step(preferred if drawn is None else options.listed.actions(drawn))
            actions = walk.actions
            after = self._left(states, actions, t) if self.post_decision else walk.states
            explored = (actions != preferred).any(axis=1)
            revised = functools.partial(self._revised, options, left, actions) if is_wide else None
            yield Move(t, points, costs, carry, after, walk.states, least, explored, revised)
            points = after

    def _revised(
        self, options: OptionBatch, left: States | None, taken: IntArray
    ) -> tuple[FloatArray, BoolArray]:
        preferred, least = options.best(self.scores(options, left))
        return least, (taken != preferred).any(axis=1)

    def learn_the_end(self, last: Move) -> None:
        """The last post-decision states are worth the terminal values that follow them."""
        if self.post_decision and last.t + 1 == self.model.horizon:
            self.update(last.next_points, last.t + 1, self.terminal(last.next_states))

    def returns(self, moves: list[Move], trace: float) -> Iterator[tuple[Move, FloatArray]]:
        """Each move's λ-return, from the last move to the first."""
        last = moves[-1]
        if last.t + 1 == self.model.horizon:
            later = self.terminal(last.next_states)
        else:
            later = self.at(last.next_points, last.t + 1)
        for move in reversed(moves):
            if trace < 1:
                later = trace * later + (1 - trace) * self.at(move.next_points, move.t + 1)
            best, explored = move.revised() if move.revised else (move.best, move.explored)
            later = np.where(explored, best, move.costs + move.carry * later)
            yield move, later

    def backward_pass(self, moves: list[Move], trace: float) -> None:
        """Move the stores toward the λ-returns: each period's in turn, or the only one at once."""
        self.learn_the_end(moves[-1])
        pairs = ((m, g) for m, g in self.returns(moves, trace) if m.points is not None)
        if self.model.horizon is not None:
            for move, returns in pairs:
                self.update(move.points, move.t, returns)
        elif listed := [(move.points, returns) for move, returns in pairs][::-1]:
            points, returns = map(np.concatenate, zip(*listed, strict=True))
            self.update(points, 0, returns)

    def snapshot(self) -> Snapshot:
        """Its values are for the model as given, and its policy for the one that is learned on."""
        model, deciding = self.model, copy.copy(self)
        deciding.stores = copy.deepcopy(self.stores)
        kept = deciding if model is self.task.pacing.original else copy.copy(deciding)
        kept.model = self.task.pacing.original
        weights = None
        used = self.stores[-(model.horizon or 1) :]
        rows = [store.weights for store in used if isinstance(store, Linear)]
        if rows and all(map(len, rows)):
            weights = np.array(rows) if model.horizon else rows[0]
        if self.post_decision:
            return Snapshot(kept._best_value, deciding._best_action, weights, kept._post_value)
        value: ValueFunction = kept._value
        if model.horizon is None and weights is not None:
            value = linear_value(cast(Linear, used[0]).basis, weights, model.dimension)
        return Snapshot(value, greedy(model, value, self.task.discount), weights)

    def start(self) -> Snapshot | None:
        """Before any learning: what the weights that were given amount to, if there are any."""
        first = self.stores[0]
        return self.snapshot() if isinstance(first, Linear) and first.weights.any() else None

    def _value(self, states: ArrayLike, t: int = 0) -> FloatArray:
        model = self.model
        t = t if t == model.horizon else model.as_time(t)
        return model.sign * self.at(model.as_states(states), t)

    def _post_value(self, states: ArrayLike, t: int = 0) -> FloatArray:
        return self.store(self.model.as_time(t) + 1)(as_points(states, "post-decision states"))

    def _best(self, states: ArrayLike, t: int) -> tuple[IntArray, FloatArray]:
        batch, t = self.model.as_states(states), self.model.as_time(t)
        actions = np.empty((len(batch), self.model.action_size), np.int64)
        costs = np.empty(len(batch))
        for rows in batches(len(batch), LISTED_STATES):
            options = OptionBatch(self.model, batch[rows], t)
            actions[rows], costs[rows] = options.best(self.scores(options))
        return actions, costs

    def _best_action(self, states: ArrayLike, t: int = 0) -> IntArray:
        return self.model.for_user(self._best(states, t)[0])

    def _best_value(self, states: ArrayLike, t: int = 0) -> FloatArray:
        if t == self.model.horizon:
            return self.model.terminal(self.model.as_states(states))
        return self.model.sign * self._best(states, t)[1]

    @property
    def discount(self) -> float:
        return self.task.discount

    def decision_values(self, states: States, actions: IntArray, t: int) -> FloatArray:
        """What decisions on post-decision values compare, in the user's sense."""
        costs = self.model.list_transitions(states, actions, t).action_costs()
        later = self.at(self._left(states, actions, t), t + 1)
        return np.asarray(self.model.sign * (costs + self.discount * later))

    def stored(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "stores": [Given(store, "store") for store in self.stores],
            "post_decision": self.post_decision,
            "discount": stand_in_discount(self.model, self.discount),
        }

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        model, after = stored.model, stored.get("post_decision", bool)
        stores = [each.function("stores", "store") for each in stored.each("stores")]
        if len(stores) != (1 if model.horizon is None else model.horizon + after):
            raise InputError("each period needs a store")
        discount = discount_in(stored) if stored.has("discount") else None
        task = Task(model, {"discount": discount, "starts": "start"})
        learned = cls(task, Table(), after)
        learned.stores = stores
        return learned
