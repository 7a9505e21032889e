"""Base-stock policies, and the search for their parameters."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from lpadp.mdp.policy import CompiledPolicy
from lpadp.mdp.records import Rule
from lpadp.mdp.storing import Stored
from lpadp.models.lost_sales.dynamics import Shelf
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.compiled import Record, record
from lpadp.runtime.errors import InputError, whole_number
from lpadp.runtime.noise import generator
from lpadp.simulation.replications import Replications

if TYPE_CHECKING:
    from lpadp.models.lost_sales.inventory import LostSales

_STEPS_PER_TRIAL = 400_000
_LONGEST_RUN = 25_000


@record(Rule)
class _OrderUpTo(NamedTuple):
    level: int
    cap: int

    def choose(self, shelf: Shelf, state: IntArray, t: int, memory: IntArray, part: int) -> int:
        return shelf.order_up_to(state, self.level, self.cap)


class BaseStockPolicy(CompiledPolicy):
    """Orders up to the position `level`, but never more than `cap` or the model's `max_order`."""

    saved_as = "policy/base-stock"

    def __init__(self, model: "LostSales", level: int, cap: int | None = None) -> None:
        self.model, self.level = model, whole_number("level", level, 0)
        self.cap = None if cap is None else whole_number("cap", cap, 0)
        self.name = "base-stock" if cap is None else "capped-base-stock"
        if self.level > model.max_position:
            raise InputError(
                f"a level of {self.level} is above {model.max_position}, the highest position "
                f"that this model allows; give it max_position={self.level}"
            )
        most = model.max_order if self.cap is None else min(self.cap, model.max_order)
        self._rule = _OrderUpTo(self.level, most)

    def compiled(self) -> Record:
        return self._rule

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "level": self.level, "cap": self.cap}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        cap = stored.whole("cap") if stored.has("cap") else None
        return cls(cast("LostSales", stored.model), stored.whole("level"), cap)

    def __repr__(self) -> str:
        cap = "" if self.cap is None else f", cap {self.cap}"
        return f"<{self.name} policy, level {self.level}{cap}>"


def _trial_cost(policy: BaseStockPolicy) -> float:
    """A multiple of the policy's cost, on the same demands in every trial."""
    model = policy.model
    steps = model.horizon or _LONGEST_RUN
    if model.discount < 1:
        steps = min(steps, model.dimension + math.ceil(8 / (1 - model.discount)))
    steps = min(steps, _LONGEST_RUN)
    rng = generator(0, "base-stock search")
    runs = Replications(model, policy, rng, _STEPS_PER_TRIAL // steps, model.discount)

    def cost_until(t: int) -> float:
        while runs.t < t:
            runs.advance(t)
        return float(runs.costs.sum())

    warm_up = cost_until(10 * model.dimension) if model.criterion.kind == "average" else 0.0
    return cost_until(steps) - warm_up


def _lowest(cost: Callable[[int], float], most: int) -> int:
    """The first minimum from 0 to `most`, of a function that falls and then no longer does."""
    return bisect_left(range(most), True, key=lambda point: cost(point + 1) >= cost(point))


def best_parameters(model: "LostSales") -> tuple[int, tuple[int, int]]:
    """The best base-stock level, and the best level and cap, as judged by simulation."""

    @functools.cache
    def cost(level: int, cap: int) -> float:
        return _trial_cost(BaseStockPolicy(model, level, cap))

    def with_best_level(cap: int) -> tuple[int, int]:
        return _lowest(lambda level: cost(level, cap), model.max_position), cap

    plain = with_best_level(model.max_order)
    # Far above the newsvendor's order a cap seldom binds, and noise would steer the search.
    highest_cap = min(model.newsvendor_order + 1, model.max_order)
    capped = with_best_level(_lowest(lambda cap: cost(*with_best_level(cap)), highest_cap))
    return plain[0], min(capped, plain, key=lambda parameters: cost(*parameters))
