"""Graphs as stochastic shortest path problems."""

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp


def solved(graph, target, **keywords):
    table = lpadp.policy_table(
        lpadp.solve_exact(lpadp.from_graph(graph, target, **keywords), tol=1e-9)
    )
    return {state: (action, value) for state, action, value in zip(*table.values(), strict=True)}


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    kind=st.sampled_from([networkx.Graph, networkx.DiGraph, networkx.MultiDiGraph]),
    edges=st.lists(
        st.tuples(
            *[st.integers(0, 7)] * 2,
            st.just(0) | st.just(0.0) | st.floats(0.1, 9),
            st.floats(0.05, 1),
        ),
        min_size=5,
        max_size=20,
    ),
    targets=st.sets(st.integers(0, 7), min_size=1, max_size=2),
)
def test_retried_and_free_edges_reach_a_target_at_dijkstras_cost(kind, edges, targets):
    graph = networkx.empty_graph(8, kind)
    for here, there, weight, chance in edges:
        graph.add_edge(here, there, minutes=weight, probability=chance, mean=weight / chance)
    backward = graph.reverse() if graph.is_directed() else graph
    distances = networkx.multi_source_dijkstra_path_length(backward, targets, weight="mean")
    found = solved(graph, targets, weight="minutes")
    values = [value for _, value in found.values()]
    np.testing.assert_allclose(values, [distances.get(node, np.inf) for node in graph], 1e-6, 1e-6)
    for node in distances:
        for _ in graph:
            node = node if node in targets else int(found[str(node)][0].split()[0])
        assert node in targets


def test_a_free_cycle_through_failed_tries_is_left_by_its_best_edge():
    graph = networkx.DiGraph()
    graph.add_edge("a", "b", weight=0, probability=0.5, otherwise="c")
    graph.add_weighted_edges_from(
        [("b", "a", 0), ("c", "a", 0), ("b", "town", 9), ("c", "town", 4)]
    )
    found = solved(graph, "town")
    assert [found[node] for node in "abc"] == [(n, pytest.approx(4)) for n in ("b", "a", "town")]


@pytest.mark.parametrize(
    ("otherwise", "best"),
    [
        ("swamp", ("town", 1 + 0.5 * 4)),
        (["swamp", "town"], ("town", 1 + 0.25 * 4)),
        ({"swamp": 0.2, "town": 0.8}, ("town", 1 + 0.1 * 4)),
        ({"swamp": 0.99, "pit": 0.01}, ("bridge", 7)),
    ],
)
def test_a_failed_try_goes_where_the_edge_says(otherwise, best):
    graph = networkx.DiGraph()
    graph.add_weighted_edges_from(
        [("home", "bridge", 3), ("bridge", "town", 4), ("swamp", "town", 4)]
    )
    graph.add_edge("home", "town", probability=0.5, otherwise=otherwise)
    graph.add_node("pit")
    assert solved(graph, "town")["home"] == (best[0], pytest.approx(best[1]))


def test_a_tuple_is_one_node_where_the_graph_has_it():
    grid = networkx.grid_2d_graph(3, 4)
    assert solved(grid, (2, 3))["(0, 0)"][1] == pytest.approx(5)
    assert lpadp.from_graph(grid, (2, 3), start=(1, 1)).start.item() == 5


@pytest.mark.parametrize(
    ("edge", "keywords", "message"),
    [
        ({}, {"target": "twon"}, "did you mean 'town'"),
        ({}, {"target": []}, "the target is empty"),
        ({}, {"start": 0}, "the start is 0"),
        ({"minutes": 1}, {"weight": "minute"}, "did you mean 'minutes'"),
        ({"weight": "3"}, {}, r"\('home', 'town'\) has '3' where a number"),
        ({"weight": np.nan}, {}, "state 'home', action 'town': the cost is nan"),
        ({"probability": 80}, {}, "state 'home', action 'town': the probability is 80"),
        ({"probability": 0.5, "otherwise": "sea"}, {}, "'sea', which is not a node"),
        ({"probability": 0.5, "otherwise": {"home": 0.5}}, {}, "sum to 0.75"),
    ],
)
def test_a_wrong_graph_names_the_node_or_edge(edge, keywords, message):
    with pytest.raises(lpadp.InputError, match=message):
        lpadp.from_graph(
            networkx.DiGraph([("home", "town", edge)]), **{"target": "town"} | keywords
        )
