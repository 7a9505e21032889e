from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse

import lpadp
from lpadp.exact.steps import is_narrow
from lpadp.exact.table import OptionTable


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
    assert is_narrow(OptionTable.of(matrix, states, np.ones(3000))) == narrow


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


METHODS = ["auto", "vi", "pi", "mpi", "lp", "dual-lp"]


def listed(rows, **options):
    """`rows[state]` lists its actions, each a cost and a dictionary of next states."""
    width = max(map(len, rows))
    P = scipy.sparse.lil_array((len(rows) * width, len(rows)))
    costs = np.full((len(rows), width), np.inf)
    for state, actions in enumerate(rows):
        for action, (cost, targets) in enumerate(actions):
            costs[state, action] = cost
            for target, chance in targets.items():
                P[state * width + action, target] += chance
    return lpadp.TabularMDP(P.tocsr(), costs, **options)


def ladder(rungs, chance, first=0, home=0, cost=3):
    """Each rung leads to the next or back home. The top is the state after the last."""
    return [[(cost, {first + n + 1: chance, home: 1 - chance})] for n in range(rungs)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("rungs", "chance"), [(1, 1e-30), (12, 0.02), (90, 0.25)])
@pytest.mark.parametrize("way_back", [False, True])
@pytest.mark.parametrize("top", [1.5, 2.5])
def test_a_rare_escape_is_taken_just_if_it_leads_somewhere_better(
    rungs, chance, way_back, top, method
):
    rows = [*ladder(rungs, chance), [(top, {rungs: 1}), *[(9, {0: 1})] * way_back]]
    rows[0].append((2, {0: 1}))
    model = listed(rows, criterion="average")
    solution, best = lpadp.solve_exact(model, method=method), min(top, 2)
    assert solution.status == "solved"
    assert solution.gain == pytest.approx(best, rel=1e-6)
    assert best - 1e-5 <= solution.bound <= best
    assert lpadp.evaluate_exact(model, solution.policy).gain == pytest.approx(best, rel=1e-6)


def fork(rungs, cost, ends, **criterion):
    """Two ladders from state 0, whose second action makes the first ladder likelier."""
    second = rungs + 2
    rows = [[(cost, {1: share, second: 1 - share}) for share in (0.25, 0.625)]]
    for first, end in zip((1, second), ends, strict=True):
        rows += [*ladder(rungs, 0.5, first, cost=cost), [end(first + rungs)]]
    return listed([*rows, [(0, {len(rows): 1})]], **criterion)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rungs", [25, 45, 130])
def test_a_choice_counts_however_late_it_tells(rungs, method):
    last = 2 * rungs + 3
    paid_once = [lambda _, cost=cost: (cost, {last: 1}) for cost in (-4, 4)]
    for_ever = [lambda top, cost=cost: (cost, {top: 1}) for cost in (-4, 4)]
    for model in (
        fork(rungs, 0, paid_once, criterion="total"),
        fork(rungs, 7, for_ever, criterion="average"),
    ):
        solution = lpadp.solve_exact(model, method=method)
        assert (solution.status, solution.policy([0])[0]) == ("solved", 1)
        assert (solution.gain or solution.values[0]) == pytest.approx(-1, rel=1e-6)
        assert -1 - 1e-5 <= solution.bound <= -1
        assert lpadp.evaluate_exact(model, [0] * (last + 1)).mean == pytest.approx(2, rel=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("discount", [1 - 2**-30, 1 - 2**-50, 1])
def test_the_steps_to_the_top_of_a_ladder(discount, method):
    model = listed([*ladder(40, 0.5, cost=1), [(0, {40: 1})]], discount=discount)
    half = Fraction(discount) / 2
    climbing = (1 - half**40) / (1 - half)
    steps = climbing / (1 - half * climbing)
    solution = lpadp.solve_exact(model, method=method)
    assert solution.status == "solved"
    assert solution.values[0] == pytest.approx(steps, rel=1e-6)
    assert steps * (1 - 1e-6) <= solution.bound <= steps
    assert lpadp.evaluate_exact(model, solution.policy).mean == pytest.approx(steps, rel=1e-9)


def test_two_halves_that_seldom_meet_share_the_time_by_their_rates():
    rng = np.random.default_rng(0)
    P = np.kron(np.eye(2), (mixing := rng.random((30, 30))) + mixing.T)
    P += np.diag(100 - P.sum(axis=1))
    P[3, 33], P[35, 5] = 1e-25, 3e-25
    model = lpadp.TabularMDP(P[:, None] / 100, np.repeat([[0], [8]], 30, 0), criterion="average")
    solution = lpadp.solve_exact(model)
    assert (solution.status, solution.gain) == ("solved", pytest.approx(2, rel=1e-6))
    shares = lpadp.evaluate_exact(model, solution.policy).stationary
    np.testing.assert_allclose(shares, np.repeat([0.75, 0.25], 30) / 30, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_a_free_way_to_the_end_costs_exactly_nothing(method):
    rows = [[(0, {1: 0.9, 2: 0.1}), (4, {2: 1})], [(3, {2: 1}), (0, {0: 0.5, 1: 0.5})]]
    model = listed([*rows, [(0, {2: 1})]], criterion="total")
    solution = lpadp.solve_exact(model, method=method)
    assert (solution.status, solution.values.tolist()) == ("solved", [0, 0, 0])
    assert -1e-12 <= solution.bound <= 0


@pytest.mark.parametrize("large", [1e8, 1e16, 1e100])
def test_each_class_has_its_own_gain_however_large_anothers_is(large):
    rows = [[(0, {1: 0.25, 3: 0.75})], [(large, {2: 1})], [(0, {1: 1})], [(1, {4: 1})]]
    solution = lpadp.solve_exact(listed([*rows, [(2, {3: 1}), (5, {4: 1})]], criterion="average"))
    assert solution.status == "solved"
    expected = [large / 8 + 1.125, large / 2, large / 2, 1.5, 1.5]
    assert solution.gains == pytest.approx(expected, rel=1e-9)


def lake(side, holes, slip, seed):
    """Each move may slip sideways. Holes and the last cell end the run."""
    row, column = np.indices((side, side)).reshape(2, -1)
    own, goal = row * side + column, side * side - 1
    ends = (np.random.default_rng(seed).random(side * side) < holes) & (row + column > 2)
    ends[goal], moves = True, []
    for down, right in (-1, 0), (0, 1), (1, 0), (0, -1):
        target = np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        moves.append(np.where(ends, own, target))
    targets = np.array([[moves[a], moves[a - 1], moves[a - 3]] for a in range(4)])
    chances = np.tile([1 - 2 * slip, slip, slip], 4 * len(own))
    entries = chances, targets.transpose(2, 0, 1).ravel(), 3 * np.arange(4 * len(own) + 1)
    P = scipy.sparse.csr_array(entries)
    return P, (P @ (own == goal)).reshape(-1, 4) * ~ends[:, None]


@pytest.mark.parametrize(("holes", "slip"), [(0.1, 1 / 3), (0.1, 0.1), (0.2, 0.1)])
def test_the_chance_of_crossing_a_large_lake_is_proved_in_floats(holes, slip, monkeypatch):
    monkeypatch.setattr("lpadp.exact.enclosure._DIGITS", [0])
    P, arrivals = lake(100, holes, slip, 100)
    model = lpadp.TabularMDP(P, rewards=arrivals, criterion="total")
    solution = lpadp.solve_exact(model, max_iterations=500)
    assert solution.status == "solved"
    values = solution.values
    assert (arrivals + (P @ values).reshape(-1, 4)).max(axis=1) == pytest.approx(values, abs=1e-11)
    own = lpadp.evaluate_exact(model, solution.policy).values
    assert own == pytest.approx(values, abs=1e-7)
    assert own[0] <= solution.bound <= own[0] + 1e-6


def test_a_plateau_hides_no_better_way_out():
    """Two pockets of equal value are joined by a long, unlikely climb."""
    rungs, end = 70, 72
    rows = [*ladder(rungs, 0.5, cost=0), [(-1, {end: 1}), (0, {71: 1})], [(-3, {end: 1})]]
    rows[0].append((-1, {end: 1}))
    solution = lpadp.solve_exact(listed([*rows, [(0, {end: 1})]], criterion="total"))
    assert (solution.status, solution.values[0]) == ("solved", pytest.approx(-3))
    assert solution.bound <= -3


def test_states_that_are_left_for_good_still_avoid_needless_costs():
    rows = [[(1e6, {1: 1}), (2, {1: 1}), (0, {2: 1})], [(1, {1: 1})], [(1e12, {2: 1})]]
    solution = lpadp.solve_exact(listed(rows, criterion="average"))
    assert (solution.gain, solution.policy([0])[0]) == (pytest.approx(1), 1)
