import itertools
import math

import networkx as nx
import numpy as np
import pytest
import scipy.optimize
from factored_cases import flattened, optimum

import lpadp
from lpadp.models import SysAdmin

GRAPHS = [
    nx.empty_graph(1),
    nx.star_graph(4),
    nx.complete_graph("abcde"),
    nx.gnp_random_graph(7, 0.3, seed=1, directed=True),
    nx.grid_2d_graph(3, 3),
    nx.cycle_graph(10, nx.DiGraph),
    nx.petersen_graph(),
]


def test_one_step_follows_the_stated_rules():
    graph = nx.DiGraph([("a", "c"), ("b", "c"), ("c", "c")])
    rates = {"failure": 0.1, "contagion": 0.5, "recovery": 0.2, "reboot_success": 0.7}
    model = SysAdmin(graph, rewards=[1, 2, 4], reboot_cost=0.25, **rates)
    assert model.machines == ["a", "c", "b"]
    states, actions = np.array([[0, 1, 0], [1, 1, 0], [1, 0, 1]]), np.array([[-1], [2], [0]])
    costs, chances = model.step(states, actions)
    assert -costs == pytest.approx([2, 2.75, 4.75])
    up = [[0.2, 0.9 / 4, 0.2], [0.9, 0.9 / 2, 0.7], [0.7, 0.2, 0.9]]
    assert chances[:, :, 1] == pytest.approx(np.array(up))


@pytest.mark.parametrize("criterion", ["discounted", "average"])
@pytest.mark.parametrize("graph", GRAPHS, ids=str)
def test_elimination_equals_the_enumerated_lp(graph, criterion):
    model = SysAdmin(graph, criterion=criterion, rewards=1 + np.arange(len(graph)) % 3)
    solution, listed = lpadp.solve_alp(model), lpadp.solve_alp(model, states="all")
    assert solution.bound is not None
    assert solution.objective == pytest.approx(listed.objective, rel=1e-7)


def test_it_equals_the_lp_written_out_in_full():
    model = SysAdmin(nx.cycle_graph(6), reboot_cost=0.3)
    (P, costs), features = flattened(model), model.basis(links=True)(model.box.states())
    rows = (0.95 * P @ features - features[:, None]).reshape(costs.size, -1)
    full = scipy.optimize.linprog(features.mean(axis=0), rows, costs.ravel(), bounds=(None, None))
    assert lpadp.solve_alp(model).objective == pytest.approx(full.fun)


def test_a_long_ring_equals_the_lp_reduced_by_symmetry():
    """With equal weights, a row depends only on how many machines are up, in how many runs."""
    size, gamma = 60, 0.95
    rows, rewards = [], []
    for up, runs in itertools.product(range(size + 1), range(size // 2 + 1)):
        if runs <= min(up, size - up) and (runs > 0 or up in (0, size)):
            counts = {0.05: size - up, 0.98 * 0.8: runs, 0.98: up - runs}
            waiting = sum(chance * count for chance, count in counts.items())
            for gain in [0, *(0.95 - chance for chance, count in counts.items() if count)]:
                rows.append([gamma - 1, gamma * (waiting + gain) - up])
                rewards.append(-up)
    reduced = scipy.optimize.linprog([1, size / 2], rows, rewards, bounds=(None, None))
    model = SysAdmin(nx.cycle_graph(size, nx.DiGraph))
    assert lpadp.solve_alp(model, model.basis()).objective == pytest.approx(reduced.fun)


def test_a_ring_of_200_is_bounded_and_simulated_but_never_listed():
    model = lpadp.load("sysadmin-ring-200", discount=0.7)
    assert model.box.size == 2**200
    solution = lpadp.solve_alp(model, time_limit=1)
    for policy in (solution.policy, *model.heuristics().values()):
        estimate = lpadp.evaluate(model, policy)
        assert 200 < estimate.mean < solution.bound < math.inf
    with pytest.raises(lpadp.TooLargeError):
        lpadp.solve_alp(model, states="all")
    with pytest.raises(lpadp.TooLargeError, match="list of next states"):
        lpadp.greedy(model, lambda x: x.sum(axis=1))(model.start)


def test_small_networks_are_solved_exactly_and_large_ones_refused():
    model = SysAdmin(nx.cycle_graph(6), reboot_cost=0.3)
    assert lpadp.solve_exact(model).value([model.start])[0] == pytest.approx(optimum(model), 1e-5)
    for machines in (12, 200):
        with pytest.raises(lpadp.TooLargeError):
            lpadp.solve_exact(SysAdmin(nx.cycle_graph(machines)))


def test_a_horizon_needs_no_list_either():
    model = SysAdmin(nx.cycle_graph(20), horizon=3)
    solution = lpadp.solve_alp(model, model.basis(), relevance="start")
    estimate = lpadp.evaluate(model, solution.policy)
    assert estimate.mean - estimate.half_width < solution.bound < 1.05 * estimate.mean


def test_the_heuristics_choose_as_described():
    policies = SysAdmin(nx.path_graph(6), rewards=[1, 1, 1, 1, 1, 0]).heuristics()
    states = [[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 0]]
    assert policies["most-at-stake"](states).tolist() == [-1, 1]
    assert policies["safest-first"](states).tolist() == [-1, 5]


def load(tmp_path, text):
    (tmp_path / "net.toml").write_text(f'model = "sysadmin"\n{text}')
    return lpadp.load(tmp_path / "net.toml")


@pytest.mark.parametrize(
    ("text", "graph"),
    [
        ('topology = "ring"\nmachines = 5', nx.cycle_graph(5)),
        ('topology = "line"\nmachines = 4\ndirected = true', nx.path_graph(4, nx.DiGraph)),
        ('topology = "star"\nmachines = 4', nx.star_graph(3)),
        ('topology = "tree"\nmachines = 7', nx.balanced_tree(2, 2)),
        ('topology = "grid"\nmachines = 6\ncolumns = 3', nx.grid_2d_graph(2, 3)),
        ('links = [["web", "db"], ["db", 7]]', nx.path_graph(3)),
    ],
)
def test_instance_files_give_the_graph(tmp_path, text, graph):
    assert load(tmp_path, text).neighbours == SysAdmin(graph).neighbours


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("machines = 3", "either topology and machines, or links"),
        ("links = []", "some nodes"),
        ('topology = "grid"\nmachines = 4', "columns"),
        ('topology = "ring"\nmachines = 4\nfailure = 2', "failure is 2"),
        ('topology = "ring"\nmachines = 4\nfailur = 0.1', "did you mean 'failure'"),
        ('topology = "ring"\nmachines = 4\nrewards = [1, 2]', "each of 4 machines"),
        ('topology = "ring"\nmachines = 4\ncriterion = "total"', "infinite"),
        ('topology = "ring"\nmachines = 1000000', "2000"),
        ('topology = "star"\nmachines = 40', "depends on 39 others"),
    ],
)
def test_bad_files_are_explained(tmp_path, text, message):
    with pytest.raises(lpadp.InputError, match=message):
        load(tmp_path, text)
