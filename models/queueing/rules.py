"""The usual scheduling heuristics, compiled.

None of them idles a server that has work. A queue whose job cannot move, because every queue
after it is full, is chosen only when the server has nothing else.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from lpadp.mdp import CompiledPolicy, EventTable, Rule, Stored
from lpadp.runtime import (
    Fixed,
    FloatArray,
    IndexArray,
    InputError,
    IntArray,
    Record,
    as_floats,
    fixed,
    index,
    inlined,
    record,
    select,
)

if TYPE_CHECKING:
    from lpadp.models.queueing.network import QueueingNetwork

_BLOCKED = -1e300


@inlined
def _highest(rule: Record, table: EventTable, state: IntArray, memory: IntArray, part: int) -> int:
    """The server's option with the highest `rule.score`. Ties go to the later queue."""
    first, end = table.options(state, part)
    best, highest = end - 1, _BLOCKED  # The last option is to idle.
    for position in range(rule.served.shape[1]):
        queue = rule.served[index(part), position]
        option = min(first + position, end - 2)
        score = rule.score(state, memory, queue)
        if len(rule.can_block):
            events, movable = table.outcomes(option), False
            for event in range(events[0], events[1]):
                movable |= table.fits(state, event)
            score = score if movable else _BLOCKED
        score = score if state[queue] else -np.inf
        best = select(score >= highest, option, best)
        highest = max(score, highest)
    return int(best)


@record(Rule)
class _Index(NamedTuple):
    """A queue's score is its offset plus a weighted sum of a few queue lengths."""

    served: IndexArray
    can_block: Fixed
    offsets: FloatArray
    width: Fixed
    queues: IndexArray
    slopes: FloatArray

    def is_light(self) -> bool:
        return True

    def score(self, state: IntArray, memory: IntArray, queue: int) -> float:
        total = self.offsets[queue]
        for entry in range(self.slopes.shape[1] if len(self.width) > 2 else len(self.width)):
            total += self.slopes[queue, entry] * state[self.queues[queue, entry]]
        return float(total)

    def choose(
        self, table: EventTable, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        return _highest(self, table, state, memory, part)


class _Heuristic(CompiledPolicy):
    _rule: Record

    def __init__(self, network: "QueueingNetwork", name: str) -> None:
        self.model, self.name = network, name
        servers = network.topology.servers.values()
        most = max(map(len, servers))
        # Repeating a last queue gives every server's loop one length, which is predictable.
        served = [queues + queues[-1:] * (most - len(queues)) for queues in servers]
        self._served, self._can_block = np.array(served, np.uint32), fixed(network.table.can_block)

    def compiled(self) -> Record:
        return self._rule

    def __repr__(self) -> str:
        return f"<{self.name} policy>"


class IndexPolicy(_Heuristic):
    """Each server takes its non-empty queue with the highest entry of offsets + slopes @ state."""

    saved_as = "policy/index"

    def __init__(
        self,
        network: "QueueingNetwork",
        name: str,
        offsets: ArrayLike = 0.0,
        slopes: ArrayLike = 0.0,
    ) -> None:
        super().__init__(network, name)
        count = network.dimension
        self._slopes = matrix = np.broadcast_to(as_floats(slopes, "slopes"), (count, count))
        width = np.count_nonzero(matrix, axis=1).max()
        queues = np.argsort(matrix == 0, axis=1, kind="stable")[:, :width]
        self._rule = _Index(
            self._served,
            self._can_block,
            np.broadcast_to(as_floats(offsets, "offsets"), count).copy(),
            fixed(min(width, 3)),
            queues.astype(np.uint32, order="C"),
            np.take_along_axis(matrix, queues, axis=1).copy(),
        )

    def stored(self) -> dict[str, Any]:
        scores = {"offsets": self._rule.offsets, "slopes": self._slopes}
        return {"model": self.model, "name": self.name, **scores}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        network, count = cast("QueueingNetwork", stored.model), stored.model.dimension
        scores = stored.floats("offsets", [count]), stored.floats("slopes", [count, count])
        return cls(network, stored.get("name", str), *scores)


# FIFO's memory: three counters, then each queue's first and last job, then the jobs. A job is
# the position of a pair (its turn, the next job in its queue or on the free list).
_TURN, _FREE, _USED, _QUEUE_ENDS = range(4)


@record(Rule)
class _Fifo(NamedTuple):
    served: IndexArray
    can_block: Fixed
    sources: IntArray
    targets: IntArray
    """The queue that each event takes a job from and puts it in, or −1."""

    def score(self, state: IntArray, memory: IntArray, queue: int) -> float:
        return -float(memory[memory[_QUEUE_ENDS + 2 * queue]])

    def choose(
        self, table: EventTable, state: IntArray, t: int, memory: IntArray, part: int
    ) -> int:
        return _highest(self, table, state, memory, part)

    def observe(self, table: EventTable, state: IntArray, memory: IntArray, outcome: int) -> bool:
        source, target = self.sources[outcome], self.targets[outcome]
        if source >= 0:
            first = _QUEUE_ENDS + 2 * source
            job = memory[first]
            memory[first] = memory[job + 1]
            memory[job + 1], memory[_FREE] = memory[_FREE], job
        if target >= 0:
            job = memory[_FREE]
            if job:
                memory[_FREE] = memory[job + 1]
            else:
                job = memory[_USED]
                memory[_USED] += 2
            memory[_TURN] += 1
            memory[job], memory[job + 1] = memory[_TURN], 0
            first = _QUEUE_ENDS + 2 * target
            memory[memory[first + 1] + 1 if memory[first] else first] = job
            memory[first + 1] = job
        return bool(memory[_USED] + 2 > len(memory))


class FifoPolicy(_Heuristic):
    """Each server takes the job that reached it first, which needs a memory of every job."""

    saved_as = "policy/fifo"

    def __init__(self, network: "QueueingNetwork") -> None:
        super().__init__(network, "fifo")
        sources, targets = np.array(network.routes, np.int64).T.copy()
        self._rule = _Fifo(self._served, self._can_block, sources, targets)

    def memory(self, states: IntArray, rng: np.random.Generator) -> IntArray:
        if states.any():
            raise InputError("FIFO starts from an empty network, where the jobs' order is known")
        header = _QUEUE_ENDS + 2 * self.model.dimension
        memory = np.zeros((len(states), header + 128), np.int64)
        memory[:, _USED] = header
        return memory

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        raise InputError(
            "FIFO depends on the order of the jobs, which the state does not hold; "
            "it can only be simulated, on the network that it was made for"
        )

    def stored(self) -> dict[str, Any]:
        return {"model": self.model}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        return cls(cast("QueueingNetwork", stored.model))
