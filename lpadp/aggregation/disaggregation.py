"""The states that stand for the groups of a hard scheme."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.aggregation.outcomes import Options, distinct
from lpadp.mdp.enumeration import reachable_states
from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.kinds.tabular import TabularMDP
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import BoolArray, FloatArray, IntArray
from lpadp.runtime.errors import InputError
from lpadp.simulation.samplers import Mixture, Sampler, Uniform, Visits

Disaggregation = Sampler | ArrayLike | None
Keys = NDArray[Any]
"""(n,) or (n, k): states with equal keys form a group."""

SAMPLES, _SIMULATOR_SAMPLES = 50_000, 2_000
_LISTED_BOX, _LISTED_COMPILED, _LISTED_PYTHON = 1_000_000, 250_000, 50_000
_CLOSING_ROUNDS = 32


def listed_states(model: Model, limit: int | None = None) -> IntArray | None:
    """Every state, or None if there are more than `limit` or than can be listed in a moment."""
    if model.box is not None:
        most = np.inf if isinstance(model, TabularMDP) else _LISTED_BOX
        return model.box.states() if model.box.size <= (limit or most) else None
    if isinstance(model, SampledModel):
        return None
    if model.varies_with_time:  # What the start leads to at one time says nothing of the others.
        return None
    most = _LISTED_COMPILED if model.is_compiled else _LISTED_PYTHON
    states, complete = reachable_states(model, limit or most)
    return states if complete else None


def _samples(model: Model) -> int:
    return _SIMULATOR_SAMPLES if isinstance(model, SampledModel) else SAMPLES


def numbered(keys: Keys) -> tuple[Keys, IntArray]:
    """The distinct keys in sorted order, and each key's number among them."""
    if keys.ndim == 1 and keys.dtype.kind == "i" and 0 <= keys.min() <= keys.max() < 4 * len(keys):
        used = np.bincount(keys) > 0  # Counting is far quicker than sorting.
        numbers = keys.astype(np.int64, copy=False) if used.all() else (np.cumsum(used) - 1)[keys]
        return np.flatnonzero(used), numbers
    found, numbers = np.unique(keys, axis=0 if keys.ndim > 1 else None, return_inverse=True)
    return found, numbers.reshape(-1)


@dataclass(frozen=True, eq=False)
class Members:
    """Distinct states with weights. A group in which all weigh 0 weighs its states equally."""

    states: IntArray
    weights: FloatArray
    complete: bool
    """Whether these are all the model's states, in the order of `listed_states`."""

    @staticmethod
    def of(model: Model, disaggregation: Disaggregation, rng: np.random.Generator) -> "Members":
        listed = listed_states(model)
        if disaggregation is None and listed is not None:
            return Members(listed, np.ones(len(listed)), True)
        source = disaggregation
        if source is None:
            bounded = model.box is not None and model.box.is_finite
            source = Mixture([Visits(), Uniform()]) if bounded else Visits()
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

    def closed(self, model: Model, keys_of: Callable[[IntArray], Keys]) -> "Members":
        """With members for the groups that these lead to, for a limited number of steps."""
        states = fresh = self.states
        known = numbered(keys_of(states))[0]
        for _ in range(_CLOSING_ROUNDS):
            targets = Options.of(model, fresh).targets
            found, numbers = numbered(np.concatenate([known, keys_of(targets)]))
            fresh = targets[~np.isin(numbers[len(known) :], numbers[: len(known)])]
            if not 0 < len(fresh) <= 2 * _samples(model) - len(states):
                break
            states, known = np.concatenate([states, fresh]), found
        weights = np.pad(self.weights, (0, len(states) - len(self.states)))
        return Members(states, weights, self.complete)

    def shares(self, groups: IntArray) -> tuple[BoolArray, FloatArray]:
        """Which states have a share in their group, and those shares."""
        weights, totals = self.weights, np.bincount(groups, self.weights)
        if not totals.all():
            weights = weights + (totals == 0)[groups]
            totals = np.bincount(groups, weights)
        return weights > 0, weights / totals[groups]
