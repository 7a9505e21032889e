"""Maximise a sum of local functions by eliminating one coordinate at a time (Dechter 1999).

A coordinate's *bucket* is a table over it and its neighbours at the time that it is eliminated.
Maximising the coordinate out leaves a *message*, which is added to the next bucket that holds it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lpadp.mdp.arrays import FloatArray, IndexArray, IntArray
from lpadp.mdp.compiled import Record, kernel, record
from lpadp.mdp.errors import TooLargeError
from lpadp.mdp.factored import Local
from lpadp.mdp.factored_dynamics import Lookup, offsets
from lpadp.mdp.noise import generator, stream_keys, uniform
from lpadp.mdp.parallel import in_parallel

MAX_WIDTH = 16
"""The most neighbours that a coordinate may have when it is eliminated: the induced width."""
MAX_ENTRIES = 1 << 22
"""In all the buckets together."""
MAX_WORK = 1 << 29
"""Entries × the number of sums that are maximised at once."""


def _check_width(width: int, most: int = MAX_WIDTH) -> None:
    if width > most:
        raise TooLargeError(
            f"variable elimination meets an induced width of {width}, and the limit is "
            f"{MAX_WIDTH}. Use basis functions on fewer coordinates, or sample the states"
        )


def _bucket_scopes(scopes: set[frozenset[int]], dimension: int) -> list[tuple[int, ...]]:
    """In order of elimination, each ending with its own coordinate."""
    import networkx as nx
    from networkx.algorithms.approximation import treewidth_min_degree, treewidth_min_fill_in

    _check_width(max(map(len, scopes), default=1) - 1)
    graph = nx.empty_graph(dimension)
    graph.add_edges_from((a, b) for scope in scopes for a in scope for b in scope if a < b)
    _check_width(graph.number_of_edges() // dimension)  # No order does better than this.
    width, tree = treewidth_min_degree(graph)
    _check_width(width, 2 * MAX_WIDTH)  # The slower heuristic is not that much better.
    width, tree = min((width, tree), treewidth_min_fill_in(graph), key=lambda found: found[0])
    _check_width(width)
    from_root = dict.fromkeys(c for bag in nx.dfs_preorder_nodes(tree) for c in sorted(bag))
    buckets = []
    for coordinate in reversed(from_root):
        neighbours = sorted(graph[coordinate])
        graph.add_edges_from((a, b) for a in neighbours for b in neighbours if a < b)
        graph.remove_node(coordinate)
        buckets.append((*neighbours, coordinate))
    return buckets


@record()
class _Tree(NamedTuple):
    buckets: Lookup
    coordinates: IndexArray
    levels: IntArray
    message_start: IndexArray
    parent_start: IndexArray
    """Where the bucket that receives each message begins."""
    source_start: IndexArray
    sources: IndexArray
    """For each entry of that bucket, the entry of the message. A root's message has none."""

    def eliminate(self, tables: FloatArray, messages: FloatArray, choices: IndexArray) -> float:
        total = 0.0
        for bucket in range(len(self.levels)):
            entry = np.uint64(self.buckets.entry_start[bucket])
            for target in range(self.message_start[bucket], self.message_start[bucket + 1]):
                most, best = -np.inf, 0
                for level in range(self.levels[bucket]):
                    best = level if tables[entry] > most else best
                    most, entry = max(most, tables[entry]), entry + np.uint64(1)
                messages[target], choices[target] = most, best
            sources = self.sources[self.source_start[bucket] : self.source_start[bucket + 1]]
            parent = tables[self.parent_start[bucket] :]
            for place in range(len(sources)):
                parent[place] += messages[sources[place]]
            if not len(sources):
                total += messages[self.message_start[bucket]]
        return total

    def trace_back(self, choices: IndexArray, state: IntArray) -> None:
        for bucket in range(len(self.levels) - 1, -1, -1):
            state[self.coordinates[bucket]] = 0
            place = self.buckets.entry(bucket, state) - self.buckets.entry_start[bucket]
            target = self.message_start[bucket] + np.int64(place) // self.levels[bucket]
            state[self.coordinates[bucket]] = choices[target]


class Variants(NamedTuple):
    """Variant k adds `amounts` at the `entries` from `start[k]` up to `start[k + 1]`."""

    start: IndexArray
    entries: IndexArray
    amounts: FloatArray


@kernel
def _maximise(
    tree: Record,
    common: FloatArray,
    variants: Variants,
    picked: IntArray,
    keys: IntArray,
    noise: float,
    room: FloatArray,
    choices: IndexArray,
    maxima: FloatArray,
    states: IntArray,
) -> None:
    tables, messages = room[: len(common)], room[len(common) :]
    for row in range(len(picked)):
        for entry in range(len(common)):
            tables[entry] = common[entry] + (noise * uniform(keys[row], entry) if noise else 0.0)
        for change in range(variants.start[picked[row]], variants.start[picked[row] + 1]):
            tables[variants.entries[change]] += variants.amounts[change]
        maxima[row] = tree.eliminate(tables, messages, choices)
        tree.trace_back(choices, states[row])


class Buckets:
    """The buckets for `sums` sums of functions on these scopes, end to end in one vector."""

    def __init__(self, scopes: Iterable[Iterable[int]], levels: Sequence[int], sums: int) -> None:
        self._levels = levels
        self._scopes = _bucket_scopes(set(map(frozenset, scopes)), len(levels))
        self.width = max(map(len, self._scopes)) - 1
        self.size = sum(math.prod(self._shape(scope)) for scope in self._scopes)
        if self.size > (limit := min(MAX_ENTRIES, MAX_WORK // sums)):
            raise TooLargeError(
                f"variable elimination needs tables of {self.size:,} entries, at an induced "
                f"width of {self.width}; with {sums:,} actions the limit is {limit:,}"
            )
        self._position = {scope[-1]: bucket for bucket, scope in enumerate(self._scopes)}
        self._lookup = Lookup.of(self._scopes, levels)
        self._tree = self._link()

    def _shape(self, scope: Sequence[int]) -> list[int]:
        return [self._levels[coordinate] for coordinate in scope]

    def place(self, factors: Sequence[Local]) -> tuple[int, FloatArray]:
        """The product of `factors` over the first bucket that holds them, and where that begins."""
        positions = (self._position[c] for factor in factors for c in factor.scope)
        bucket = min(positions, default=len(self._scopes) - 1)
        scope = self._scopes[bucket]
        product = np.ones(self._shape(scope))
        for factor in factors:
            table = factor.table.transpose(np.argsort([scope.index(c) for c in factor.scope]))
            product *= table.reshape([self._levels[c] if c in factor.scope else 1 for c in scope])
        return int(self._lookup.entry_start[bucket]), product.ravel()

    def _link(self) -> _Tree:
        shapes = [self._shape(scope[:-1]) for scope in self._scopes]
        message_start = offsets([math.prod(shape) for shape in shapes])
        parent_start, sources = [], []
        for bucket, (scope, shape) in enumerate(zip(self._scopes, shapes, strict=True)):
            numbers = np.arange(*message_start[bucket : bucket + 2]).reshape(shape)
            start, spread = self.place([Local(scope[:-1], numbers)]) if shape else (0, np.zeros(0))
            parent_start.append(start)
            sources.append(spread.astype(np.uint32))
        own = [scope[-1] for scope in self._scopes]
        return _Tree(
            self._lookup,
            np.array(own, np.uint32),
            np.array(self._shape(own), np.int64),
            message_start,
            np.array(parent_start, np.uint32),
            offsets([len(each) for each in sources]),
            np.concatenate(sources),
        )

    def maximise(
        self, common: FloatArray, variants: Variants, picked: IntArray, noise: float = 0.0
    ) -> tuple[FloatArray, IntArray]:
        """Each picked variant's maximum over all states, and a state that attains it.

        Each first has a random amount of its own, up to `noise`, added to every entry.
        """
        count, messages = len(picked), int(self._tree.message_start[-1])
        maxima, states = np.empty(count), np.empty((count, len(self._levels)), np.int64)
        keys = stream_keys(generator(hash(noise), "perturbed elimination"), count)

        def work(rows: slice) -> None:
            given = self._tree, common, variants, picked[rows], keys[rows], noise
            room, choices = np.empty(self.size + messages), np.empty(messages, np.uint32)
            _maximise(*given, room, choices, maxima[rows], states[rows])

        in_parallel(work, count, grain=1 + 200_000 // self.size)
        return maxima, states
