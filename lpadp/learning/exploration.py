"""How to choose among options whose costs are only estimated."""

import math
from typing import NamedTuple

import numpy as np

from lpadp.learning.steps import fraction
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import positive_number
from lpadp.runtime.noise import stream_keys, uniform


@record()
class Dice(NamedTuple):
    """One stream of random numbers."""

    key: int
    position: IntArray

    @staticmethod
    def of(rng: np.random.Generator) -> "Dice":
        return Dice(int(stream_keys(rng, 1)[0]), np.zeros(1, np.int64))

    def roll(self) -> float:
        self.position[0] += 1
        return uniform(self.key, self.position[0])

    def exponential(self) -> float:
        return -math.log(1 - self.roll())


@record()
class Exploration(NamedTuple):
    """With probability `epsilon` any option, and otherwise the best after these distortions."""

    epsilon: float = 0.0
    temperature: float = 0.0
    bonus: float = 0.0
    noise: float = 0.0

    def pick(self, options: Record, first: int, end: int, dice: Dice) -> int:
        """One of the options from `first` up to `end`, which have a `mean` and a `spread`."""
        if self.epsilon > 0 and dice.roll() < self.epsilon:
            return first + int(dice.roll() * (end - first))
        best, least = first, np.inf
        for option in range(first, end):
            score = options.mean(option)
            if self.temperature > 0:  # The best after Gumbel noise is a Boltzmann draw.
                score += self.temperature * math.log(dice.exponential())
            if self.bonus > 0:
                score -= self.bonus * options.spread(option)
            if self.noise > 0:
                radius = math.sqrt(2 * dice.exponential())
                score += self.noise * radius * math.cos(2 * math.pi * dice.roll())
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
def _pick(rule: Exploration, scores: _Scores, starts: IntArray, dice: Dice, out: IntArray) -> None:
    for group in range(len(out)):
        out[group] = rule.pick(scores, starts[group], starts[group + 1], dice)


def pick(
    scores: FloatArray,
    starts: IntArray,
    rule: Exploration = GREEDY,
    rng: np.random.Generator | None = None,
    spreads: FloatArray | None = None,
) -> IntArray:
    """One position in each group of `scores`, by default that of the first least one."""
    out = np.empty(len(starts) - 1, np.int64)
    dice = Dice(0, np.zeros(1, np.int64)) if rng is None else Dice.of(rng)
    _pick(rule, _Scores(scores, scores if spreads is None else spreads), starts, dice, out)
    return out
