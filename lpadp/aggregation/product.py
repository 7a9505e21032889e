"""The lecture's sum q(m, u, n) = Σ d(m, i) Σ p(i, u, j) a(j, n), in one pass over the rows.

Members' rows and next states' labels lie far apart in memory. So entries go through in batches,
with each kind of look-up in a short loop of its own, where the processor overlaps the waits.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from lpadp.aggregation.membership import Matrix, narrowed, require_shares
from lpadp.mdp.arrays import FloatArray, IndexArray, IntArray, kernel_ready, scratch
from lpadp.mdp.compiled import Record, inlined, kernel, record, signed
from lpadp.mdp.parallel import in_parallel
from lpadp.mdp.rows import SparseRows, sparse_rows

_ENTRIES_PER_THREAD = 200_000
_CELLS_PER_CALL = 1 << 21
_BATCH_ENTRIES, _BATCH_MEMBERS = 2048, 128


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
class _Whole(NamedTuple):
    """Hard aggregation needs one look-up for each next state."""

    labels: IndexArray

    def scatter(self, sums: _Sums, held: int, count: int) -> int:
        for entry in range(np.uint64(held)):
            sums.offsets[entry] += self.labels[sums.targets[entry]]
        for entry in range(np.uint64(held)):
            count = sums.add(sums.offsets[entry], sums.amounts[entry], count)
        return count


@record()
class _Shared(NamedTuple):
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
    """(M·A, M) from matrices (M, N), (N·A, J) and (J, M). Rows of infinite cost stay empty."""
    size, width = len(costs), costs.size
    members = sparse_rows(narrowed(disaggregation))
    is_hard = aggregation.nnz == aggregation.shape[0]
    shares = (
        _Whole(kernel_ready(aggregation.indices, np.uint32))
        if is_hard
        else _Shared(sparse_rows(narrowed(aggregation)))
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
