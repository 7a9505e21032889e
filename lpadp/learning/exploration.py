"""How to choose among options whose costs are only estimated, and the bias of choosing."""

import functools
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lpadp.learning.stores import fraction
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import FloatArray, IntArray, States, as_floats
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError, positive_number
from lpadp.runtime.noise import stream_keys, uniform


@record()
class RandomStream(NamedTuple):
    """One stream of random numbers, which kernels can draw from."""

    key: int
    position: IntArray

    @staticmethod
    def of(rng: np.random.Generator) -> "RandomStream":
        return RandomStream(int(stream_keys(rng, 1)[0]), np.zeros(1, np.int64))

    def uniform(self) -> float:
        self.position[0] += 1
        return uniform(self.key, self.position[0])

    def exponential(self) -> float:
        return -math.log(1 - self.uniform())


@record()
class Exploration(NamedTuple):
    """With probability `epsilon` any option, and otherwise the best after these distortions."""

    epsilon: float = 0.0
    temperature: float = 0.0
    bonus: float = 0.0
    noise: float = 0.0

    def pick(self, options: Record, first: int, end: int, stream: RandomStream) -> int:
        """One of the options from `first` up to `end`, which have a `mean` and a `spread`."""
        if self.epsilon > 0 and stream.uniform() < self.epsilon:
            return first + int(stream.uniform() * (end - first))
        best, least = first, np.inf
        for option in range(first, end):
            score = options.mean(option)
            if self.temperature > 0:  # The best after Gumbel noise is a Boltzmann draw.
                score += self.temperature * math.log(stream.exponential())
            if self.bonus > 0:
                score -= self.bonus * options.spread(option)
            if self.noise > 0:
                radius = math.sqrt(2 * stream.exponential())
                score += self.noise * radius * math.cos(2 * math.pi * stream.uniform())
            if score < least:
                best, least = option, score
        return best


GREEDY = Exploration()


def epsilon_greedy(epsilon: float = 0.1) -> Exploration:
    """A random action with probability `epsilon`. With 0 there is no exploration."""
    return Exploration(epsilon=fraction("epsilon", epsilon))


def boltzmann(temperature: float) -> Exploration:
    """Probabilities in proportion to exp(−estimated cost / temperature)."""
    return Exploration(temperature=positive_number("temperature", temperature))


def interval_estimation(standard_errors: float = 2.0) -> Exploration:
    """The best action when each estimate is flattered by this many standard errors."""
    return Exploration(bonus=positive_number("standard_errors", standard_errors))


def perturbed(deviation: float) -> Exploration:
    """The best action after normal noise is added to each estimate."""
    return Exploration(noise=positive_number("deviation", deviation))


@record()
class _Scores(NamedTuple):
    means: FloatArray
    spreads: FloatArray

    def mean(self, option: int) -> float:
        return float(self.means[option])

    def spread(self, option: int) -> float:
        return float(self.spreads[option])


@kernel
def _pick(
    rule: Exploration, scores: _Scores, starts: IntArray, stream: RandomStream, out: IntArray
) -> None:
    for group in range(len(out)):
        out[group] = rule.pick(scores, starts[group], starts[group + 1], stream)


def pick(
    scores: FloatArray,
    starts: IntArray,
    rule: Exploration = GREEDY,
    rng: np.random.Generator | None = None,
    spreads: FloatArray | None = None,
) -> IntArray:
    """One position in each group of `scores`, by default that of the first least one."""
    out = np.empty(len(starts) - 1, np.int64)
    stream = RandomStream(0, np.zeros(1, np.int64)) if rng is None else RandomStream.of(rng)
    _pick(rule, _Scores(scores, scores if spreads is None else spreads), starts, stream, out)
    return out


class OptionBatch:
    """The options of some states at time t, for methods that weigh each one.

    A choice takes one option in each of a state's groups, of which the first is no decision.
    """

    def __init__(self, model: Model, states: States, t: int) -> None:
        self.states, self.t = states, t
        self.listed = model.list_transitions(states, t=t)
        self.owners, self.decided = self.listed.option_owners(), self.listed.decided()

    def drift(self, function: Callable[[States], FloatArray]) -> tuple[FloatArray, FloatArray]:
        """f at each state, and each option's share in E f(next state) − f(state)."""
        count = len(self.states)
        values = function(np.concatenate([self.states, self.listed.next_states]))
        here = np.repeat(values[:count], np.diff(self.listed.first_outcomes()), axis=0)
        return values[:count], self.listed.matrix() @ (values[count:] - here)

    def choose(
        self,
        scores: FloatArray,
        rule: Exploration = GREEDY,
        rng: np.random.Generator | None = None,
        spreads: FloatArray | None = None,
    ) -> IntArray:
        """A choice for each state, (n, groups)."""
        picked = pick(scores, self.listed.option_start, rule, rng, spreads)
        return picked.reshape(-1, self.listed.groups)

    def best(self, scores: FloatArray) -> tuple[IntArray, FloatArray]:
        """Each state's action (n, k) with the least sum of scores, and that sum."""
        choice = self.choose(scores)
        return self.listed.actions(choice), scores[choice].sum(axis=1)


def max_bias(means: ArrayLike, deviations: ArrayLike) -> float:
    """Clark's estimate of E max − max E, for independent normal estimates.

    The maximum of two has known moments. It is then treated as normal, and meets the next.
    A minimum has the same bias with the signs of the means and of the result changed.
    """
    centres, spreads = as_floats(means, "means").ravel(), as_floats(deviations, "deviations")
    if not centres.size or spreads.size not in (1, centres.size) or (spreads < 0).any():
        raise InputError("give some means, and one deviation for all or for each, none negative")
    variances = np.broadcast_to(spreads.ravel() ** 2, centres.shape)
    estimates = zip((centres - centres.max()).tolist(), variances.tolist(), strict=True)
    return float(functools.reduce(_moments_of_max, estimates)[0])


def _moments_of_max(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    """The mean and variance of the larger of two independent normals, given theirs."""
    (mean, variance), (other_mean, other_variance) = one, other
    if not (scale := math.sqrt(variance + other_variance)):
        return max(mean, other_mean), 0.0
    lead = (mean - other_mean) / scale
    ahead, edge = NormalDist().cdf(lead), scale * NormalDist().pdf(lead)
    first = mean * ahead + other_mean * (1 - ahead) + edge
    second = (mean**2 + variance) * ahead + (other_mean**2 + other_variance) * (1 - ahead)
    return first, max(second + (mean + other_mean) * edge - first**2, 0.0)
