"""The most violated rows of a factored model, by variable elimination.

A basis function on a few coordinates has an expectation that depends only on their parents. So
under each action a row's violation is a sum of local functions of the state (Guestrin, Koller,
Parr and Venkataraman 2003; Schuurmans and Patrascu 2001).

Such a sum is maximised by eliminating one coordinate at a time (Dechter 1999). A coordinate's
*bucket* is a table over it and its neighbours at the time that it is eliminated. Maximising the
coordinate out leaves a *message*, which is added to the next bucket that holds it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from lpadp.alp.oracles.oracle import Answer, Oracle, Question
from lpadp.basis import Basis
from lpadp.basis.terms import Products
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.kinds.factored import Action, FactoredModel, Local, Lookup, offsets
from lpadp.mdp.model import Model, require_model
from lpadp.runtime.arrays import FloatArray, IndexArray, IntArray
from lpadp.runtime.compiled import Record, kernel, record
from lpadp.runtime.errors import InputError, TooLargeError, positive_number
from lpadp.runtime.noise import generator, stream_keys, uniform
from lpadp.runtime.threads import in_parallel

MAX_WIDTH = 16
"""The most neighbours that a coordinate may have when it is eliminated: the induced width."""
MAX_ENTRIES = 1 << 22
"""In all the buckets together."""
MAX_WORK = 1 << 29
"""Entries × the number of sums that are maximised at once."""
_ROUNDING = 1e-14
_EXACT_SHARE = 1 / 8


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
class _BucketTree(NamedTuple):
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

    def _link(self) -> _BucketTree:
        shapes = [self._shape(scope[:-1]) for scope in self._scopes]
        message_start = offsets([math.prod(shape) for shape in shapes])
        parent_start, sources = [], []
        for bucket, (scope, shape) in enumerate(zip(self._scopes, shapes, strict=True)):
            numbers = np.arange(*message_start[bucket : bucket + 2]).reshape(shape)
            start, spread = self.place([Local(scope[:-1], numbers)]) if shape else (0, np.zeros(0))
            parent_start.append(start)
            sources.append(spread.astype(np.uint32))
        own = [scope[-1] for scope in self._scopes]
        return _BucketTree(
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


class _Summand(NamedTuple):
    """sign × coefficient number `column` × the product of `factors`."""

    column: int
    factors: Sequence[Local]
    sign: float = 1.0

    def scope(self) -> set[int]:
        return {coordinate for factor in self.factors for coordinate in factor.scope}


def _functions(products: Products, levels: Sequence[int]) -> list[list[Local]]:
    """Each basis function's factors, as tables."""
    values = products.factor_table(max(levels))
    factors = [
        Local(c, values[: levels[c], f]) for f, c in enumerate(products.coordinates.tolist())
    ]
    terms = np.split(products.factors, products.factor_start[1:-1])
    return [[factors[factor] for factor in term] for term in terms]


class _ViolationSums:
    """V(x) − discount × E V′(x′) − cost(x, a) in buckets, as a linear map of the coefficients.

    The coefficients are V's weights, then V′'s times −discount, then −1 for the payoffs.
    """

    def __init__(self, model: FactoredModel, products: Products) -> None:
        self._model, self._functions = model, _functions(products, model.levels)
        self._count = count = len(self._functions)
        self._holders: list[list[int]] = [[] for _ in model.levels]
        for column, function in enumerate(self._functions):
            for factor in function:
                self._holders[factor.scope[0]].append(column)
        common = [_Summand(column, function) for column, function in enumerate(self._functions)]
        common += [self._expectation(column, {}) for column in range(count)]
        common += self._payoffs(model.payoffs)
        own = [self._difference(action) for action in model.actions.values()]
        scopes = (summand.scope() for group in (common, *own) for summand in group)
        self.buckets = Buckets(scopes, model.levels, len(own))

        self._common = self._matrix(common).tocsr()
        self._sizes = abs(self._common).max(axis=0).toarray().ravel()
        self._sizes[-1] = 0.0
        # Keep a row only for each entry of the buckets that an action changes.
        changes = scipy.sparse.vstack(list(map(self._matrix, own)), format="coo")
        touched, rows = np.unique(changes.row, return_inverse=True)
        shape = len(touched), changes.shape[1]
        self._own = scipy.sparse.csr_array((changes.data, (rows, changes.col)), shape=shape)
        self._start = offsets(
            np.bincount(touched // self.buckets.size, minlength=len(own)).tolist()
        )
        self._entries = (touched % self.buckets.size).astype(np.uint32)

    def _expectation(self, column: int, changed: Mapping[int, Local]) -> _Summand:
        factors = []
        for factor in self._functions[column]:
            transition = changed.get(factor.scope[0], self._model.transitions[factor.scope[0]])
            factors.append(Local(transition.scope, transition.table @ factor.table))
        return _Summand(self._count + column, factors)

    def _payoffs(self, payoffs: Iterable[Local]) -> list[_Summand]:
        """Each entry holds its own allowance for rounding, so a large one loosens no other."""
        share = self._model.sign * _ROUNDING
        eased = (Local(each.scope, each.table - share * np.abs(each.table)) for each in payoffs)
        return [_Summand(2 * self._count, [payoff]) for payoff in eased]

    def _difference(self, action: Action) -> list[_Summand]:
        """What the action adds to the sum under the usual transitions."""
        summands = self._payoffs(action.payoffs)
        for column in sorted({column for c in action.transitions for column in self._holders[c]}):
            summands.append(self._expectation(column, action.transitions))
            summands.append(self._expectation(column, {})._replace(sign=-1.0))
        return summands

    def _matrix(self, summands: Sequence[_Summand]) -> scipy.sparse.coo_array:
        amounts, rows, columns = [np.zeros(0)], [np.zeros(0, int)], [np.zeros(0, int)]
        for summand in summands:
            start, table = self.buckets.place(summand.factors)
            used = np.flatnonzero(table)
            amounts.append(summand.sign * table[used])
            rows.append(start + used)
            columns.append(np.full(len(used), summand.column))
        places = np.concatenate(rows), np.concatenate(columns)
        shape = self.buckets.size, 2 * self._count + 1
        return scipy.sparse.coo_array((np.concatenate(amounts), places), shape=shape)

    def worst(
        self, weights: FloatArray, later: FloatArray, gain: float, perturbation: float
    ) -> tuple[float, IntArray, IntArray]:
        """The largest sum, and some states with large sums, and the positions of their actions.

        `later` holds the next period's weights, times the discount.
        All actions have nearly the same worst state, and such rows add little to the LP. So for
        most actions the sum is first perturbed, by noise too small to hide the violation.
        """
        coefficients = self._model.sign * np.concatenate([weights, -later, [-1.0]])
        common = self._common @ coefficients
        variants = Variants(self._start, self._entries, self._own @ coefficients)
        actions = np.arange(len(self._model.actions))
        maxima, states = self.buckets.maximise(common, variants, actions)
        proved = float(maxima.max() + _ROUNDING * (self._sizes @ np.abs(coefficients)))
        noise = perturbation * float(maxima.max() + gain) / self._model.dimension
        if noise <= 0:
            return proved, states, actions
        ranked, exact = np.argsort(-maxima, kind="stable"), math.ceil(_EXACT_SHARE * len(actions))
        actions = np.resize(ranked, max(len(ranked), self._count))
        perturbed = self.buckets.maximise(common, variants, actions[exact:], noise)[1]
        return proved, np.concatenate([states[ranked[:exact]], perturbed]), actions


class Elimination(Oracle):
    """The oracle of a `FactoredModel` under a built-in basis. Its relevance is uniform.

    One search returns the worst row, and about as many other bad ones as there are columns.
    `perturbation` is the strength of the noise that makes those differ.
    """

    def __init__(self, model: Model, smoothing: float = 0.8, perturbation: float = 3.0) -> None:
        require_model(model)
        if (factored := model.as_factored()) is None:
            raise InputError(f"variable elimination needs a FactoredModel, not {model!r}")
        self._model, self._given = factored, model
        self.smoothing = 0.0 if smoothing == 0 else positive_number("smoothing", smoothing, below=1)
        self._perturbation = (
            0.0 if perturbation == 0 else positive_number("perturbation", perturbation)
        )
        self._prepared: tuple[Basis, _ViolationSums] | None = None

    def _products(self, basis: Basis) -> Products:
        form = basis.closed_form(self._model.dimension)
        if form is None:
            raise InputError(f"variable elimination needs a built-in basis, not {basis}")
        return form.products

    def _violations(self, basis: Basis) -> _ViolationSums:
        if self._prepared is None or self._prepared[0] is not basis:
            self._prepared = basis, _ViolationSums(self._model, self._products(basis))
        return self._prepared[1]

    def width(self, basis: Basis) -> int:
        """The induced width under this basis. Past the limits it raises a TooLargeError."""
        return self._violations(basis).buckets.width

    def mean_features(self, basis: Basis) -> FloatArray:
        levels = np.array(self._model.levels)[:, None]
        uniform = (np.arange(levels.max()) < levels) / levels
        return np.asarray(self._products(basis).means(uniform[None])[0])

    def search(self, question: Question) -> Answer:
        model, value = question.model, question.value
        if not self._given.same_dynamics(model):
            raise InputError(f"this oracle was made for another model than {model.name}")
        if model.criterion.kind == "total" and question.discount == 1:
            raise InputError("variable elimination takes any criterion but the total")
        violations, weights = self._violations(value.basis), np.atleast_2d(value.weights)
        later = np.pad(weights[1:], ((0, 1), (0, 0))) if model.horizon else weights
        periods = [
            violations.worst(now, question.discount * then, question.gain, self._perturbation)
            for now, then in zip(weights, later, strict=True)
        ]
        proved, states, actions = zip(*periods, strict=True)
        labels = np.array(list(self._model.actions))[np.concatenate(actions)]
        times = np.repeat(np.arange(len(periods)), list(map(len, actions)))
        return Answer(np.concatenate(states), labels, proved, times)


def elimination_for(model: Model, basis: Basis, criterion: Criterion) -> Elimination | None:
    """The oracle, if the model is factored and the basis keeps it within the limits."""
    if model.as_factored() is None or criterion.kind == "total":
        return None
    oracle = Elimination(model)
    try:
        oracle.width(basis)
    except InputError:
        return None
    return oracle
