import dataclasses
import itertools
import math
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from report_cases import NAMES, criss_cross, machine

import lpadp
from lpadp import report
from lpadp.report.axes import label, legend
from lpadp.runtime.time_limits import Trace


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def solved():
    return lpadp.solve_exact(criss_cross())


def texts(artists):
    return [artist.get_text() for artist in artists]


def words_in_cells(ax):
    """{(x, y): the legend's word for that cell's colour}."""
    image, key = ax.images[0], ax.get_legend()
    colours = [patch.get_facecolor() for patch in key.get_patches()]
    word_of = dict(zip(colours, texts(key.get_texts()), strict=True))
    left, _, bottom, _ = image.get_extent()
    return {
        (int(left + 0.5 + x), int(bottom + 0.5 + y)): word_of[image.to_rgba(pick)]
        for (y, x), pick in np.ma.ndenumerate(image.get_array())
    }


def test_regions_show_a_priority_rule(solved, ax):
    rule = dataclasses.replace(solved, policy=solved.model.priority(["q3", "q1", "q2"]))
    assert report.plot_regions(rule, ax, part="A") is ax
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("q1", "q3")
    assert words_in_cells(ax) == {
        (q1, q3): "q3" if q3 else "q1" if q1 else "idle"
        for q1, q3 in itertools.product(range(7), repeat=2)
    }


def test_regions_hold_the_other_coordinates_where_they_are_told(solved, ax):
    report.plot_regions(solved, ax, part=0, x="q2", y=0, at=(0, 0, 2), xlim=(1, 5))
    cells = words_in_cells(ax)
    assert set(cells) == set(itertools.product(range(1, 6), range(7)))
    served = solved.policy([(q1, q2, 2) for q2, q1 in cells])[:, 0]
    assert list(cells.values()) == [["q1", "q2", "q3", "idle"][queue] for queue in served]
    assert "q3 = 2" in ax.get_title()


def test_a_policy_with_memory_is_shown_by_its_visits(solved, ax):
    fifo = dataclasses.replace(solved, policy=solved.model.heuristics()["fifo"])
    cells = words_in_cells(report.plot_regions(fifo, ax, part="A"))
    assert (cells[0, 0], cells[2, 0], cells[0, 2], cells[3, 1]) == ("idle", "q1", "q3", "q1")
    assert "visits" in ax.get_title()


def test_a_horizon_is_an_axis(ax):
    model = machine(horizon=5)
    values, expected = np.zeros(4), {}
    for t in reversed(range(5)):
        table = model.costs + (model.transition_matrix @ values).reshape(4, 2)
        values = table.min(axis=1)
        expected |= {(s, t): ["run", "repair"][a] for s, a in enumerate(table.argmin(axis=1))}
    assert words_in_cells(report.plot_regions(lpadp.solve_exact(model), ax)) == expected


def test_a_tables_states_and_actions_go_by_name(ax):
    report.plot_regions(solution := lpadp.solve_exact(machine()), ax)
    assert texts(ax.get_xticklabels()) == ["new", "worn", "old", "broken"]
    words = texts(ax.get_yticklabels())
    shown = [words[int(y)] for y in ax.lines[0].get_ydata()]
    assert shown == lpadp.policy_table(solution)["action"]


def test_orders_are_shown_just_where_the_exact_solve_went(ax):
    model = lpadp.load("lost-sales-2")
    solution = lpadp.solve_exact(model)
    report.plot_regions(solution, ax, xlim=(0, 25), ylim=(0, 25))
    orders = {(x, y): order for (y, x), order in np.ma.ndenumerate(ax.images[0].get_array())}
    assert set(orders) == set(map(tuple, solution.states.tolist()))
    assert list(orders.values()) == solution.policy(list(orders)).tolist()


def test_a_users_functions_are_not_asked_about_what_is_no_state(ax):
    asked = set()

    def actions(state):
        asked.add(state)
        return [0, 1]

    def outcomes(state, action):
        grown = (state[0] + 1 - action, state[1] + action)
        return [(0.8, grown if sum(grown) <= 5 else state, grown[action]), (0.2, (0, 0), 0.0)]

    model = lpadp.MDP(actions=actions, outcomes=outcomes, start=(0, 0), discount=0.9)
    solution = lpadp.solve_exact(model)
    greedy = dataclasses.replace(solution, policy=lpadp.greedy(model, lambda x: 1.0 * x[:, 0]))
    cells = words_in_cells(report.plot_regions(greedy, ax))
    assert max(map(sum, [*cells, *asked])) == 5


def test_value_slices_follow_the_function(solved, ax):
    def value(states, t=0):
        return np.asarray(states) ** 2 @ [1.0, 10.0, 100.0]

    report.plot_values(dataclasses.replace(solved, value=value), ax, x="q3", y="q1", at=(0, 2, 0))
    assert texts(ax.get_legend().get_texts()) == ["q1 = 0", "q1 = 2", "q1 = 4", "q1 = 6"]
    for q1, line in zip((0, 2, 4, 6), ax.lines, strict=True):
        assert line.get_xydata().tolist() == [[q3, q1**2 + 40 + 100 * q3**2] for q3 in range(7)]


def test_policies_have_their_intervals_and_marks(ax):
    estimates = {
        "good": lpadp.Estimate(10.0, 0.5),
        "rough": lpadp.Estimate(14.0, 3.0, converged=False),
        "wild": lpadp.Estimate(math.inf, math.inf, stable=False),
    }
    report.plot_policies(lpadp.Comparison(estimates, {}), ax, bound=8.0)
    bars = [bar.get_segments()[0].tolist() for bar in ax.collections]
    assert bars == [[[9.5, 0], [10.5, 0]], [[11, 1], [17, 1]]]
    assert [each.lines[0].get_mfc() == "white" for each in ax.containers] == [False, True]
    assert list(ax.lines[-1].get_xdata()) == [8, 8]
    assert ax.get_xlim()[0] < 8 < 17 < ax.get_xlim()[1]
    assert [(text.get_text(), text.get_position()[1]) for text in ax.texts] == [("unstable", 2)]


def test_a_rounding_error_is_not_blown_up_into_a_gap(ax):
    report.plot_policies(lpadp.Comparison({"a": lpadp.Estimate(5, 0)}, {}), ax, bound=5 - 1e-12)
    assert np.ptp(ax.get_xlim()) > 1e-3


def test_a_races_figures_are_labelled_as_having_chosen_the_winner(solved, ax):
    history = Trace.of("rough figure of each leader", [(0.5, 9.0), (2.0, 7.0)])
    report.plot_convergence(dataclasses.replace(solved, history=history), ax)
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 9], [2, 7]]
    assert "chose the policy" in ax.get_title(loc="right")


@pytest.mark.parametrize("sign", [1, -1])
def test_errors_are_in_the_users_sense(sign, ax):
    table = machine()
    payoffs = {"costs" if sign == 1 else "rewards": sign * table.costs}
    model = lpadp.TabularMDP(table.transition_matrix, discount=0.9, **payoffs)
    exact, errors = np.zeros(4), np.array([1.0, -2.0, 0.5, 3.0])
    for _ in range(400):
        choices = table.costs + 0.9 * (table.transition_matrix @ exact).reshape(4, 2)
        exact = choices.min(axis=1)
    rough = dataclasses.replace(
        lpadp.solve_exact(model),
        value=lambda states, t=0: (sign * exact + errors)[np.ravel(states)],
        policy=lambda states, t=0: np.zeros(len(states), int),
    )
    report.plot_errors(lpadp.validate(model, rough), ax)
    expected, wrong = np.column_stack([sign * exact, errors]), choices.argmin(axis=1) != 0
    for dots, rows in zip(ax.collections, (~wrong, wrong), strict=True):
        np.testing.assert_allclose(dots.get_offsets(), expected[rows], atol=1e-6)


def test_a_long_line_has_every_queue_and_route_and_no_overlap():
    model = lpadp.load("reentrant-21")
    ax = report.plot_network(model, Figure((9.4, 4)).add_subplot())
    places = {text.get_text().split()[0]: text.get_position() for text in ax.texts}
    assert "q4\nμ 0.167" in texts(ax.texts)
    tips = [patch._posA_posB[1] for patch in ax.patches if isinstance(patch, FancyArrowPatch)]
    for name in model.topology.names:  # Each has one way in: an arrival, or a route.
        assert sum(np.allclose(tip, places[name], atol=0.38) for tip in tips) == 1
    ax.figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_the_other_networks_have_their_links():
    def links(model):
        ax = report.plot_network(model, Figure().add_subplot())
        names = {tuple(text.get_position()): text.get_text().split()[0] for text in ax.texts}
        ends = [line for each in ax.collections for line in each.get_segments()]
        return {frozenset(names[tuple(end)] for end in line) for line in ends}

    graph = nx.Graph([("web", "db"), ("db", "disk"), ("db", "cache")])
    assert links(lpadp.models.SysAdmin(graph)) == set(map(frozenset, graph.edges))
    legs = (airline := lpadp.load("airline")).coordinate_names
    assert links(airline) == set(map(frozenset, itertools.product(legs[:3], legs[3:])))
    own = machine()
    own.graph = lambda: graph
    assert links(own) == set(map(frozenset, graph.edges))


def test_a_users_graph_with_groups_is_drawn_in_columns(ax):
    graph = nx.DiGraph(groups={"ward": "12 beds"})
    graph.add_node("triage", group="door", inflow="5 a day")
    graph.add_nodes_from(["mild", "acute"], group="ward", outflow="home")
    graph.add_edge("triage", "acute", label="0.2")
    model = machine()
    model.graph = lambda: graph
    places = {text.get_text(): text.get_position() for text in report.plot_network(model, ax).texts}
    assert places.keys() == {*graph, "door", "ward", "12 beds", "5 a day", "home", "0.2"}
    columns = [places[name][0] for name in ("door", "triage", "ward", "mild", "acute")]
    assert columns[0] == columns[1] < columns[2] == columns[3] == columns[4]
    assert columns[1] < places["0.2"][0] < columns[4]


def test_a_tables_graph_shows_the_policy(ax):
    report.plot_network(lpadp.solve_exact(machine()), ax)
    nodes = ["new\n→ run", "worn\n→ run", "old\n→ repair", "broken\n→ repair"]
    assert texts(ax.texts) == [*nodes, "0.3", "0.3", "1", "1"]


@given(st.integers(1, 9), st.integers(0, 1000))
@example(1, 0)
def test_any_small_table_has_an_arrow_for_each_move(count, seed):
    targets = np.random.default_rng(seed).integers(count, size=(count, 2))
    P = np.eye(count)[targets]
    model = lpadp.TabularMDP(P, np.zeros((count, 2)), first_axis="state", discount=0.5)
    ax = report.plot_network(model, Figure().add_subplot())
    state_of = {text.get_bbox_patch(): int(text.get_text()) for text in ax.texts}
    arrows = {(state_of[arrow.patchA], state_of[arrow.patchB]) for arrow in ax.patches}
    assert arrows == {(a, b) for a in range(count) for b in targets[a] if a != b}


@given(st.text(max_size=20) | st.text("$\\_^{x ", max_size=8))
@example(NAMES[1])
@example(NAMES[3])
def test_any_name_is_plain_text_in_a_legend(name):
    ax = Figure().add_subplot()
    legend(ax, ax.plot([0]), [name])
    (text,) = ax.get_legend().get_texts()
    drawn, is_formula = text._preprocess_math(text.get_text())
    assert not is_formula
    assert drawn == name or not name.isprintable()
    assert len(label(name * 9, 12).replace(r"\$", "$")) <= 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "q11"}, "did you mean 'q1'"),
        ({"x": 3}, "from 0 to 2"),
        ({"x": "q1", "y": 0}, "different"),
        ({"part": "C"}, "expected one of: A, B"),
        ({"at": (0, 0, 99)}, "not a state"),
        ({"xlim": (50, 60)}, "no value"),
        ({"ax": [1]}, "one Matplotlib Axes"),
    ],
)
def test_bad_options_are_named(solved, options, message):
    with pytest.raises(lpadp.InputError, match=message):
        report.plot_regions(solved, **options)


def test_matplotlib_is_imported_only_to_draw():
    code = (
        "import sys, lpadp; plot = lpadp.report.plot_network; lpadp.write_report\n"
        "assert 'matplotlib' not in sys.modules\n"
        "import matplotlib; matplotlib.use('pdf')\n"
        "ax = plot(lpadp.load('four-queue'))\n"
        "assert matplotlib.pyplot.gca() is ax and matplotlib.get_backend() == 'pdf'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
