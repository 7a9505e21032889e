"""The reduced problem as a tabular model, in its two forms.

The transition matrix is built once. A baseline changes only the costs.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from lpadp.aggregation.membership import (
    Matrix,
    StoredMembership,
    indicator,
    narrowed,
    require_shares,
)
from lpadp.aggregation.outcomes import OptionMatrix, PairMatrix
from lpadp.aggregation.schemes.scheme import Aggregation
from lpadp.mdp.kinds.tabular import SparseRows, sparse_rows
from lpadp.mdp.policy import ValueFunction
from lpadp.mdp.transitions import runs
from lpadp.runtime.arrays import BoolArray, FloatArray, IndexArray, IntArray, kernel_ready, scratch
from lpadp.runtime.compiled import Record, inlined, kernel, record, signed
from lpadp.runtime.errors import InputError
from lpadp.runtime.threads import in_parallel

_ENTRIES_PER_THREAD = 200_000
_CELLS_PER_CALL = 1 << 21
_BATCH_ENTRIES, _BATCH_MEMBERS = 2048, 128
_CELLS_PER_OPTION = 4
_NO_CHANCE = 1e-12


@record()
class _Sums(NamedTuple):
    """One aggregate state's rows, dense, with the cell of action u and state n at u·M + n."""

    cells: FloatArray
    touched: IndexArray
    targets: IndexArray
    """A batch of entries: their next states, their actions' first cells, and their amounts."""
    offsets: IndexArray
    amounts: FloatArray
    fetched: FloatArray

    def add(self, cell: Any, amount: float, count: int) -> int:
        """Add an amount, and return how many cells are now touched."""
        if self.cells[cell] == 0 and amount > 0:
            self.touched[count] = cell
            count += 1
        self.cells[cell] += amount
        return count


@record()
class _HardLabels(NamedTuple):
    """Hard aggregation needs one look-up for each next state."""

    labels: IndexArray

    def scatter(self, sums: _Sums, held: int, count: int) -> int:
        for entry in range(np.uint64(held)):
            sums.offsets[entry] += self.labels[sums.targets[entry]]
        for entry in range(np.uint64(held)):
            count = sums.add(sums.offsets[entry], sums.amounts[entry], count)
        return count


@record()
class _SoftShares(NamedTuple):
    rows: SparseRows

    def scatter(self, sums: _Sums, held: int, count: int) -> int:
        for entry in range(np.uint64(held)):
            first, end = self.rows.span(signed(sums.targets[entry]))
            for share in range(first, end):
                cell = sums.offsets[entry] + self.rows.columns[share]
                count = sums.add(cell, sums.amounts[entry] * self.rows.entries[share], count)
        return count


@inlined
def _fetch(rows: Record, members: SparseRows, first: int, end: int, actions: int) -> float:
    """Read the ends of these members' rows, which brings them into the cache."""
    total = 0.0
    for member in range(first, end):
        row = signed(members.columns[member]) * actions
        low, high = rows.span(row)[0], rows.span(row + actions - 1)[1] - np.uint64(1)
        total += rows.entries[low] + rows.column(low, low)
        total += rows.entries[high] + rows.column(low, high)
    return total


@inlined
def _sum_members(
    rows: Record, members: SparseRows, shares: Record, costs: FloatArray, node: int, sums: _Sums
) -> int:
    """Add up one aggregate state's rows, and return how many cells they touch."""
    size, actions = costs.shape
    start, stop = signed(members.starts[node]), signed(members.starts[node + 1])
    count = held = 0
    for member in range(start, stop):
        if (member - start) % _BATCH_MEMBERS == 0:
            ahead = min(member + _BATCH_MEMBERS, stop)
            sums.fetched[0] = _fetch(rows, members, member, ahead, actions)
        for action in range(actions):
            if costs[node, action] == np.inf:
                continue
            first, end = rows.span(signed(members.columns[member]) * actions + action)
            total = 0.0
            for entry in range(first, end):
                total += rows.entries[entry]
            weight = members.entries[member] / total
            for entry in range(first, end):
                if held == _BATCH_ENTRIES:
                    count, held = shares.scatter(sums, held, count), 0
                slot = np.uint64(held)
                sums.targets[slot], sums.offsets[slot] = rows.column(first, entry), action * size
                sums.amounts[slot] = weight * max(rows.entries[entry], 0.0)
                held += 1
    return int(shares.scatter(sums, held, count))


@kernel
def _sum_rows(
    rows: Record,
    members: SparseRows,
    shares: Record,
    costs: FloatArray,
    span: tuple[int, int],
    sums: _Sums,
    cells: IntArray,
    amounts: FloatArray,
) -> tuple[int, int]:
    """List the positive cells of aggregate states while there is room. Return where both end."""
    filled = 0
    for node in range(span[0], span[1]):
        if filled + len(sums.cells) > len(cells):
            return node, filled
        for position in range(_sum_members(rows, members, shares, costs, node, sums)):
            cell = signed(sums.touched[position])
            cells[filled], amounts[filled] = node * len(sums.cells) + cell, sums.cells[cell]
            sums.cells[cell] = 0.0
            filled += 1
    return span[1], filled


def triple_product(
    disaggregation: Matrix, rows: Record, aggregation: Matrix, costs: FloatArray
) -> Matrix:
    """q(m, u, n) = Σ d(m, i) Σ p(i, u, j) a(j, n), in one pass over the model's rows.

    The result is (M·A, M), from matrices (M, N), (N·A, J) and (J, M). Rows of infinite cost stay
    empty. Members' rows and next states' labels lie far apart in memory. So entries go through in
    batches, with each kind of look-up in a short loop of its own, where the processor overlaps the
    waits. docs/benchmarks.md sets it beside SciPy's product.
    """
    size, width = len(costs), costs.size
    members = sparse_rows(narrowed(disaggregation))
    is_hard = aggregation.nnz == aggregation.shape[0]
    shares = (
        _HardLabels(kernel_ready(aggregation.indices, np.uint32))
        if is_hard
        else _SoftShares(sparse_rows(narrowed(aggregation)))
    )

    def work(nodes: slice) -> list[tuple[NDArray[Any], FloatArray]]:
        targets, offsets = (scratch(_BATCH_ENTRIES, np.uint32) for _ in range(2))
        touched, batch = scratch(width, np.uint32), scratch(_BATCH_ENTRIES)
        sums = _Sums(scratch(width), touched, targets, offsets, batch, scratch(1))
        node, found, held = nodes.start, [], 0
        while node < nodes.stop:
            room = width + _CELLS_PER_CALL
            cells, amounts = np.empty(room, np.int64), np.empty(room)
            span = node, nodes.stop
            node, filled = _sum_rows(rows, members, shares, costs, span, sums, cells, amounts)
            found.append((cells[:filled], amounts[:filled]))
            held += filled
            # Early aggregate states may be unlike the rest, so the forecast is cautious.
            require_shares(held * max(size / (node - nodes.start) / 4, 1), "the reduced problem")
        return found

    grain = 1 + _ENTRIES_PER_THREAD * size // (1 + len(rows.entries))
    pieces = [piece for found in in_parallel(work, size, grain) for piece in found]
    cells, amounts = map(np.concatenate, zip(*pieces, strict=True))
    row, column = (part.astype(np.int32) for part in np.divmod(cells, size))
    return scipy.sparse.coo_array((amounts, (row, column)), shape=(width, size)).tocsr()


class ReducedForm(ABC):
    """A tabular problem whose first M states are the aggregate states."""

    aggregation: Aggregation
    matrix: Matrix
    stages = 1
    """How many of its steps make one step of the model."""

    @abstractmethod
    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        """(states, actions), to be minimised."""

    def arguments(
        self, baseline: ValueFunction | None, terminal: FloatArray | None, periods: int | None
    ) -> dict[str, Any]:
        """The arguments of a `TabularMDP`. With a horizon, it runs `periods` to `terminal`."""
        model, costs = self.aggregation.model, self.costs(baseline)
        arguments = {
            "P": narrowed(self.matrix),
            f"{model.payoff}s": model.sign * costs,
            "criterion": model.criterion.kind,
            "discount": model.discount ** (1 / self.stages),
            "name": f"reduced {model.name}",
            "start": self.aggregation.start,
        }
        if terminal is not None and periods is not None:
            arguments["horizon"] = self.stages * periods
            arguments["terminal"] = np.pad(terminal, (0, len(costs) - len(terminal)))
        return arguments


class SharedAction(ReducedForm):
    """The lecture's form: an aggregate state takes an action that all its members have."""

    actions: IntArray
    """(A, k): the model's action behind each column."""

    def __init__(
        self, aggregation: Aggregation, t: int = 0, pairs: PairMatrix | None = None
    ) -> None:
        self.aggregation, self._t, self._given_pairs = aggregation, t, pairs
        model, membership = aggregation.model, aggregation.membership
        members = aggregation.disaggregation
        table, states = model.as_table(), aggregation.states[:, 0]
        if table is not None and isinstance(membership, StoredMembership):
            # The model's own rows are read in place.
            if len(states) < table.state_count or (states[1:] <= states[:-1]).any():
                members = members @ indicator(states, table.state_count)
            rows, shares, costs = table.rows, membership.matrix, table.costs
            self.actions = np.arange(costs.shape[1]).reshape(-1, 1)
        else:
            rows, costs = sparse_rows(narrowed(self._pairs.rows())), self._pairs.costs(None)
            shares, self.actions = membership(self._pairs.options.targets), self._pairs.actions
        self._plain_costs = np.asarray(members @ costs)
        if len(stuck := np.flatnonzero(self._plain_costs.min(axis=1) == np.inf)):
            raise self._explain(stuck, costs[members[stuck[:1]].indices] < np.inf)
        self.matrix = triple_product(members, rows, shares, self._plain_costs)

    @cached_property
    def _pairs(self) -> PairMatrix:
        model, states = self.aggregation.model, self.aggregation.states
        return self._given_pairs or PairMatrix.of(OptionMatrix.of(model, states, self._t))

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        if baseline is None:
            return self._plain_costs
        return self.aggregation.average(self._pairs.costs(baseline))

    def _explain(self, stuck: IntArray, available: BoolArray) -> InputError:
        """Name a few members of the first stuck state that between them rule out every action."""
        aggregation, model = self.aggregation, self.aggregation.model
        members = aggregation.states[aggregation.disaggregation[stuck[:1]].indices]
        left = np.ones(available.shape[1], np.bool_)
        clauses: list[str] = []
        while left.any() and len(clauses) < 5:
            member = int(np.argmin((available & left).sum(axis=1)))
            left &= available[member]
            names = [model.action_name(action) for action in self.actions[available[member]]]
            listed = ", ".join(names if len(names) <= 6 else [*names[:6], "…"])
            clauses.append(f"state {model.state_name(members[member])} has only {listed}")
        others = f" Nor do those of {len(stuck) - 1:,} more." if len(stuck) > 1 else ""
        return InputError(
            f"the members of {aggregation.name(stuck[0])} share no action: {'; '.join(clauses)}."
            f"{others} Split them, or let solve_aggregate give each state its own action"
        )


class OwnActions(ReducedForm):
    """Each original state takes its own action, so a step has two stages.

    First an aggregate state draws a member and one part of its decision. Then that part takes an
    option, which leads to an aggregate state. A part is drawn with the largest probability that
    its options use, so the problem grows with the sum of the parts' sizes, not their product.
    """

    stages = 2

    def __init__(self, aggregation: Aggregation, options: OptionMatrix) -> None:
        self.aggregation, self._options = aggregation, options
        size, listed = aggregation.size, options.listed
        slots = -listed.least(-options.masses)
        count, groups = slots.shape
        slots[:, 0] = np.maximum(1 - slots[:, 1:].sum(axis=1), slots[:, 0])
        drawn = np.flatnonzero((slots.ravel() > _NO_CHANCE) & (aggregation.model.discount > 0))
        owners, places = runs(listed.group_sizes().ravel()[drawn])
        self._chosen = listed.option_start[drawn][owners] + places
        self._slots = slots.ravel()[drawn][owners]
        self._shape = size + len(drawn), int(places.max(initial=0)) + 1
        self._rows = (size + owners) * self._shape[1] + places

        draws = aggregation.disaggregation @ Matrix(
            (slots.ravel()[drawn], (drawn // groups, np.arange(len(drawn)))), (count, len(drawn))
        )
        left_over = np.maximum(self._slots - options.masses[self._chosen], 0.0)
        stays = indicator(options.own[drawn[owners] // groups], len(options.targets), left_over)
        shares = aggregation.membership(options.targets)
        require_shares(len(self._chosen) * shares.nnz / shares.shape[0], "the reduced problem")
        moves = (options.moves[self._chosen] + stays) @ shares
        moves.data /= np.repeat(self._slots, np.diff(moves.indptr))
        # With a discount of 0 nothing is drawn, and where an aggregate state leads is immaterial.
        rests = scipy.sparse.eye_array(size, format="csr") * (not len(drawn))
        stacked = scipy.sparse.block_array([[rests, draws], [moves, None]], format="csr")
        stacked.eliminate_zeros()
        rows = np.concatenate([np.arange(size) * self._shape[1], self._rows])
        self.matrix = Matrix(indicator(rows, self._shape[0] * self._shape[1]).T @ stacked)

    def costs(self, baseline: ValueFunction | None) -> FloatArray:
        listed, costs = self._options.listed, self._options.costs(baseline)
        # Each group's least cost is paid in the first stage, and an option's excess in the second.
        member_costs, excess = listed.least(costs).sum(axis=1), listed.excess(costs)[self._chosen]
        table = np.full(self._shape, np.inf)
        table[: self.aggregation.size, 0] = self.aggregation.disaggregation @ member_costs
        table.ravel()[self._rows] = excess / (self._slots * self.aggregation.model.discount**0.5)
        return table


def form_for(aggregation: Aggregation, shared_action: bool, t: int = 0) -> ReducedForm:
    """The two forms agree when each aggregate state has one member. Then take the smaller."""
    if shared_action:
        return SharedAction(aggregation, t)
    options = OptionMatrix.of(aggregation.model, aggregation.states, t)
    room = _CELLS_PER_OPTION * len(options.masses)
    if aggregation.disaggregation.nnz == aggregation.size and options.pair_count <= room:
        pairs = PairMatrix.of(options, limit=np.inf)
        if len(aggregation.states) * len(pairs.actions) <= _CELLS_PER_OPTION * room:
            return SharedAction(aggregation, t, pairs)
    return OwnActions(aggregation, options)
