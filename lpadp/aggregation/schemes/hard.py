"""Hard aggregation: each state belongs to one group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.aggregation.membership import Matrix, Membership, StoredMembership, indicator
from lpadp.aggregation.outcomes import OptionMatrix
from lpadp.aggregation.schemes.scheme import Aggregation, Scheme, states_if_few
from lpadp.mdp.model import Model
from lpadp.mdp.state_index import distinct, sorted_distinct
from lpadp.mdp.storing import Given, Stored
from lpadp.runtime.arrays import FloatArray, IntArray, as_floats
from lpadp.runtime.errors import InputError
from lpadp.simulation.samplers import Mixture, Sampler, Uniform, Visits

Disaggregation = Sampler | ArrayLike | None
Keys = NDArray[Any]
"""(n,) or (n, k): states with equal keys form a group."""
KeyFunction = Callable[[IntArray], Keys]

_SAMPLES, _SIMULATOR_SAMPLES = 50_000, 2_000
_CLOSING_ROUNDS = 32


def _samples(model: Model) -> int:
    return _SAMPLES if model.as_simulator() is None else _SIMULATOR_SAMPLES


@dataclass(frozen=True, eq=False)
class Members:
    """The distinct states that stand for the groups, with weights.

    A group in which all weigh 0 weighs its states equally.
    """

    states: IntArray
    weights: FloatArray
    complete: bool
    """Whether these are all the model's states, in the order of `listed_states`."""

    @staticmethod
    def of(model: Model, disaggregation: Disaggregation, rng: np.random.Generator) -> "Members":
        listed = states_if_few(model)
        if disaggregation is None and listed is not None:
            return Members(listed, np.ones(len(listed)), True)
        source = disaggregation
        if source is None:
            is_bounded = model.box is not None and model.box.is_finite
            source = Mixture([Visits(), Uniform()]) if is_bounded else Visits()
        drawn = model.as_states(
            source.draw(model, _samples(model), rng) if isinstance(source, Sampler) else source
        )
        if not len(drawn):
            raise InputError("disaggregation holds no states")
        known = model.start[None] if listed is None else listed
        states, numbers = distinct(np.concatenate([known, drawn]))
        counts = np.bincount(numbers[len(known) :], minlength=len(states)).astype(np.float64)
        weights = np.ones(len(states)) if disaggregation is None else counts
        return Members(states, weights, listed is not None and len(states) == len(listed))

    def closed(self, model: Model, keys_of: KeyFunction) -> "Members":
        """With members for the groups that these lead to, for a limited number of steps."""
        states = fresh = self.states
        known = sorted_distinct(keys_of(states))[0]
        for _ in range(_CLOSING_ROUNDS):
            targets = OptionMatrix.of(model, fresh).targets
            found, numbers = sorted_distinct(np.concatenate([known, keys_of(targets)]))
            fresh = targets[~np.isin(numbers[len(known) :], numbers[: len(known)])]
            if not 0 < len(fresh) <= 2 * _samples(model) - len(states):
                break
            states, known = np.concatenate([states, fresh]), found
        weights = np.pad(self.weights, (0, len(states) - len(self.states)))
        return Members(states, weights, self.complete)


class ByKey(Membership):
    """A state whose key no member has joins the group with the nearest key."""

    saved_as = "membership/keys"

    def __init__(self, keys_of: KeyFunction, known: Keys) -> None:
        from scipy.spatial import KDTree

        self._keys_of, self._known, self.size = keys_of, known, len(known)
        self._tree = KDTree(known) if known.ndim > 1 else None

    def __call__(self, states: IntArray) -> Matrix:
        known = self._known
        if not len(states):
            return Matrix((0, len(known)))
        keys = self._keys_of(states)
        if self._tree is not None:
            return indicator(np.asarray(self._tree.query(keys)[1]), len(known))
        groups = np.searchsorted(known, keys).clip(max=len(known) - 1)
        if known.dtype.kind in "if":
            groups -= (groups > 0) & (keys - known[groups - 1] < known[groups] - keys)
        return indicator(groups, len(known))

    def stored(self) -> dict[str, Any]:
        return {"keys_of": Given(self._keys_of, "function"), "keys": self._known}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        known = stored.array("keys", kinds="biufUS")
        if known.ndim not in (1, 2) or not known.size:
            raise InputError("keys must hold one for each group")
        return cls(stored.function("keys_of", "function"), known)


def partition(
    model: Model,
    description: str,
    members: Members,
    keys_of: KeyFunction,
    compile_: Callable[[Keys], Membership | None] = lambda known: None,
) -> Aggregation:
    """The groups of states with equal keys, in sorted order."""
    if not members.complete:
        members = members.closed(model, keys_of)
    known, groups = sorted_distinct(keys_of(members.states))
    belongs = indicator(groups, len(known))
    membership: Membership
    if members.complete and model.box is not None:
        membership = StoredMembership(model.box, belongs)
    else:
        membership = compile_(known) or ByKey(keys_of, known)
    states, weights = members.states, members.weights
    if not weights.all():
        weights = weights + (np.bincount(groups, weights) == 0)[groups]
        kept = weights > 0
        states, groups, weights = states[kept], groups[kept], weights[kept]
    shares = weights / np.bincount(groups, weights)[groups]
    disaggregation = Matrix(indicator(groups, len(known), shares).T)
    return Aggregation(model, description, states, disaggregation, membership, known)


def feature_rows(function: Callable[[IntArray], ArrayLike], states: IntArray) -> NDArray[Any]:
    """A user's features as an array (n, k)."""
    features = as_floats(function(states.copy()), "features")
    if features.ndim not in (1, 2) or len(features) != len(states) or not features.size:
        raise InputError(
            f"the features of {len(states)} states must have shape (n,) or (n, k), "
            f"not {features.shape}"
        )
    return features.reshape(len(states), -1)


class Labels:
    """A user's labels or, `as_features`, features, as checked keys."""

    saved_as = "function/labels"

    def __init__(
        self, labels: ArrayLike | Callable[[IntArray], ArrayLike], as_features: bool = False
    ) -> None:
        self.labels, self._as_features = labels, as_features

    def __call__(self, states: IntArray) -> Keys:
        """An array of labels is asked only about all the states at once."""
        if self._as_features and callable(self.labels):
            return feature_rows(self.labels, states)
        try:
            given = self.labels(states.copy()) if callable(self.labels) else self.labels
            labels = np.asarray(given)
        except ValueError as error:
            raise InputError(f"labels: {error}") from error
        if labels.shape not in ((len(states),), (len(states), 1)):
            raise InputError(f"labels must have shape ({len(states)},), not {labels.shape}")
        if labels.dtype.kind == "O":
            plain = np.array(labels.tolist())  # Numbers must sort as numbers.
            is_plain = plain.dtype.kind != "O" and plain.shape == labels.shape
            labels = plain if is_plain else labels.astype(str)
        return (as_floats(labels, "labels") if labels.dtype.kind == "f" else labels).reshape(-1)

    def stored(self) -> dict[str, Any]:
        return {"function": Given(self.labels, "function"), "as_features": self._as_features}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(stored.function("function", "function"), stored.get("as_features", bool))


class Hard(Scheme):
    """Groups by label: an array for a tabular model, or a function from (n, d) to (n,).

    Aggregate states follow the sorted labels. Disaggregation is uniform over a group's members,
    or over its sampled members when they cannot be listed. Given states or a sampler, such as
    `Visits(policy)`, it follows how often each state occurs.
    """

    def __init__(
        self,
        labels: ArrayLike | Callable[[IntArray], ArrayLike],
        disaggregation: Disaggregation = None,
    ) -> None:
        self.labels, self.disaggregation = labels, disaggregation

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        box = model.box
        if not callable(self.labels) and (box is None or not box.is_finite):
            raise InputError(f"the states of {model.name} are not numbered; make labels a function")
        members = Members.of(model, self.disaggregation, rng)
        if not callable(self.labels) and not members.complete:
            raise InputError(f"{model.name} has too many states to list; make labels a function")
        return partition(model, "hard aggregation", members, Labels(self.labels))


class Features(Scheme):
    """Groups the states whose features agree. `function` maps (n, d) to (n, k)."""

    def __init__(
        self, function: Callable[[IntArray], ArrayLike], disaggregation: Disaggregation = None
    ) -> None:
        if not callable(function):
            raise InputError(f"Features takes a function of a batch of states, not {function!r}")
        self.function, self.disaggregation = function, disaggregation

    def aggregate(self, model: Model, rng: np.random.Generator) -> Aggregation:
        members = Members.of(model, self.disaggregation, rng)
        return partition(model, "features", members, Labels(self.function, True))
