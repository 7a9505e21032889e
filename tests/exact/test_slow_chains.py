import numpy as np
import pytest
import scipy.sparse

import lpadp
from lpadp.exact.narrow import is_narrow
from lpadp.exact.table import Table


def valleys(states, reach=40, seed=81):
    """A ring with many valleys of almost equal cost, which a policy crosses in short hops."""
    rng, rows = np.random.default_rng(seed), 4 * states
    centres = np.arange(rows) // 4 + rng.integers(-reach, reach, rows)
    targets = (centres[:, None] + [0, 2, 7]) % states
    entries = rng.dirichlet([2, 2, 2], rows).ravel(), targets.ravel(), 3 * np.arange(rows + 1)
    costs = 2 + np.sin(np.arange(states) / 50)[:, None] + rng.random((states, 4))
    return scipy.sparse.csr_array(entries, (rows, states)), costs


@pytest.mark.parametrize("criterion", [{"criterion": "average"}, {"discount": 0.9999}])
def test_a_long_ring_needs_few_rounds(criterion):
    P, costs = valleys(30_000)
    model = lpadp.TabularMDP(P, costs, **criterion)
    solution = lpadp.solve_exact(model, max_iterations=70)
    assert solution.status == "solved"
    values = solution.values
    backed_up = (costs + model.discount * (P @ values).reshape(costs.shape)).min(axis=1)
    assert backed_up - values == pytest.approx(solution.gain or 0, abs=1e-5)


def test_two_rings_keep_their_own_gains():
    rings = [valleys(6000, 12, seed) for seed in (1, 2)]
    P = scipy.sparse.block_diag([P for P, _ in rings], format="csr")
    both = lpadp.TabularMDP(P, np.vstack([rings[0][1], rings[1][1] + 1]), criterion="average")
    solution = lpadp.solve_exact(both)
    alone = [lpadp.solve_exact(lpadp.TabularMDP(*ring, criterion="average")) for ring in rings]
    assert solution.status == "solved"
    gains = lpadp.evaluate_exact(both, solution.policy).gains
    assert gains[[0, -1]] == pytest.approx([alone[0].gain, alone[1].gain + 1], rel=1e-5)


@pytest.mark.parametrize(("target", "narrow"), [(None, True), (0, False), ("far", False)])
def test_a_band_is_narrow_only_if_no_factor_can_fill_in(target, narrow):
    states = np.arange(3000)
    ahead = np.minimum(states + 1, 2999)
    if target == 0:
        ahead[1::2] = 0
    elif target is not None:
        ahead[:1500] = states[1500:]
    matrix = scipy.sparse.csr_array((np.ones(3000), ahead, np.arange(3001)), (3000, 3000))
    assert is_narrow(Table.of(matrix, states, np.ones(3000))) == narrow


def test_a_maze_with_a_sealed_cell_needs_few_rounds():
    side = 100
    row, column = np.indices((side, side)).reshape(2, -1)
    own, goal, sealed = row * side + column, side * side - 1, 5 * side + 5
    wall = (np.random.default_rng(0).random(side * side) < 0.1) & (row + column < 2 * side - 6)
    wall[[sealed - side, sealed + side, sealed - 1, sealed + 1]] = True
    moves = []
    for down, right in (-1, 0), (0, 1), (1, 0), (0, -1):
        target = np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        moves.append(np.where(wall[target] | (own == goal), own, target))
    targets = np.array([[moves[a], moves[a - 1], moves[a - 3]] for a in range(4)])
    rows = 4 * side * side
    entries = np.tile([0.8, 0.1, 0.1], rows), targets.transpose(2, 0, 1).ravel()
    P = scipy.sparse.csr_array((*entries, 3 * np.arange(rows + 1)))
    maze = lpadp.TabularMDP(P, np.tile(own[:, None] != goal, 4), criterion="average")
    solution = lpadp.solve_exact(maze, max_iterations=150)
    assert solution.status == "solved"
    assert solution.gains[[side * side // 2, sealed, goal]] == pytest.approx([0, 1, 0], abs=1e-6)
