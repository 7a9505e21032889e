import math

import networkx
import numpy as np
import pytest
from reference import SMALL_QUEUES, optimal_values, small_network, small_network_arrays

import lpadp
from lpadp.basis import Indicator
from lpadp.models import QueueingNetwork


def queue(name, server="A", rate=1.0, **fields):
    return {"name": name, "server": server, "service_rate": rate, **fields}


@pytest.mark.parametrize("idling", [True, False])
def test_the_dynamics_are_the_documented_ones(idling):
    states, _, P, costs = small_network_arrays(idling=idling)
    solution = lpadp.solve_alp(small_network(idling=idling, discount=0.9), Indicator(states), "all")
    np.testing.assert_allclose(solution.value(states), optimal_values(P, costs, 0.9), rtol=1e-7)


def test_a_jackson_network_has_its_product_form_mean():
    queues = [
        queue("a", "A", 3, arrival_rate=1, next={"b": 0.6, "a": 0.2}),
        queue("b", "B", 2, next={"a": 0.5}, holding_cost=3),
    ]
    model, loads = QueueingNetwork(queues, clock_rate=9), np.array([2 / 3, 1.2 / 2])
    assert list(model.topology.loads().values()) == pytest.approx(loads)
    for policy in model.heuristics().values():
        estimate = lpadp.evaluate(model, policy)
        assert abs(estimate.mean - loads / (1 - loads) @ [1, 3]) < 2 * estimate.half_width


def test_fifo_gives_every_class_the_pollaczek_khinchine_wait():
    arrivals, rates, costs = np.array([0.2, 1.0]), np.array([0.5, 4.0]), np.array([1.0, 5.0])
    fields = zip("ab", arrivals, rates, costs, strict=True)
    model = QueueingNetwork(
        [queue(n, "A", r, arrival_rate=a, holding_cost=c) for n, a, r, c in fields]
    )
    wait = (arrivals / rates**2).sum() / (1 - (arrivals / rates).sum())
    estimate = lpadp.evaluate(model, model.heuristics()["fifo"], 0.005)
    assert abs(estimate.mean - costs @ (arrivals * (wait + 1 / rates))) < 2 * estimate.half_width


def test_each_heuristic_picks_by_its_own_index():
    rules, states = (
        lpadp.load("four-queue").heuristics(),
        [[9, 3, 1, 2], [2, 0, 0, 2], [0, 0, 0, 0]],
    )
    expected = {
        "longest-queue": [[0, 1], [3, -1], [-1, -1]],
        "last-buffer-first": [[3, 1], [3, -1], [-1, -1]],
        "c-mu": [[3, 2], [3, -1], [-1, -1]],
        "max-pressure": [[0, 1], [3, -1], [-1, -1]],
    }
    assert {name: rules[name](states).tolist() for name in expected} == expected
    with pytest.raises(lpadp.InputError, match="order of the jobs"):
        rules["fifo"](states)


def test_a_blocked_queue_is_served_last():
    model = QueueingNetwork([queue("a", next="b", capacity=2), queue("b", capacity=2)])
    assert model.priority("ab")([[1, 1], [1, 2]]).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("name", "published"), [("longest-queue", 45.04), ("fifo", 45.71), ("alp", 33.37)]
)
def test_the_published_four_queue_figures(name, published):
    model = lpadp.load("four-queue")
    policy = model.heuristics().get(name) or lpadp.solve(model, name, prove=False).policy
    estimate = lpadp.evaluate(model, policy, 0.025)
    excess, noise = estimate.mean - published, math.hypot(estimate.half_width, 0.6)
    assert estimate.converged and (excess if name == "alp" else abs(excess)) <= noise


def test_the_bundled_lines_and_criss_cross_cases_have_their_published_loads():
    for classes in range(6, 22, 3):
        loads = lpadp.load(f"reentrant-{classes}").topology.loads()
        assert list(loads.values()) == pytest.approx([0.9] * (classes // 3))
    assert lpadp.load("criss-cross-ih").topology.loads() == pytest.approx({"A": 0.9, "B": 0.6})


def test_a_graph_gives_the_same_network():
    graph = networkx.DiGraph()
    for fields in SMALL_QUEUES:
        graph.add_node(fields["name"], **{k: fields[k] for k in fields.keys() - {"name", "next"}})
    graph.add_weighted_edges_from(
        [("a", "b", 0.7), ("a", "a", 0.1), ("b", "c", 0.5)], "probability"
    )
    assert QueueingNetwork.from_graph(graph).same_dynamics(QueueingNetwork(SMALL_QUEUES))
    del graph.edges["a", "b"]["probability"]
    with pytest.raises(lpadp.InputError, match="from 'a' to 'b' needs a 'probability'"):
        QueueingNetwork.from_graph(graph)


def test_overload_is_refused_only_where_the_cost_is_infinite():
    overloaded = [queue("a", "A", 9, arrival_rate=1, next="b"), queue("b", "Paint", 0.8)]
    with pytest.raises(lpadp.ModelError, match=r"server 'Paint' has a load of 1\.25"):
        QueueingNetwork(overloaded)
    with pytest.raises(lpadp.ModelError, match="load"):
        QueueingNetwork(overloaded, discount=0.9).with_criterion(criterion="average")
    with pytest.raises(lpadp.ModelError, match="queue 'a' never leave"):
        QueueingNetwork([queue("a", arrival_rate=0.1, next="a")])
    assert QueueingNetwork([{**overloaded[0], "capacity": 5}, overloaded[1]]).dimension == 2


FILE = """model = "queueing-network"
criterion = "average"
[[queues]]
name = "a"
server = "A"
arrival_rate = 1
service_rate = 2
next = "b"
[[queues]]
name = "b"
server = "A"
service_rate = 4
"""


def test_a_file_from_windows_reads_the_same_and_keywords_override_it(tmp_path):
    path = tmp_path / "line.toml"
    path.write_bytes(FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    model = lpadp.load(path, discount=0.9)
    assert (model.name, model.clock_rate, model.criterion.kind) == ("line", 5, "discounted")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "arrival_rate",
            "arival_rate",
            "queue 'a': unknown key 'arival_rate'; did you mean 'arrival_rate'",
        ),
        ("criterion", "critrion", "did you mean 'criterion'"),
        ("service_rate = 4", "", "queue 'b': service_rate is missing"),
        ("= 4", "= -4", "queue 'b': service_rate is -4"),
        ("= 4", "= nan", "service_rate is nan"),
        ("= 4", "= true", "service_rate is True"),
        ("= 4", "= 0,4", "line 12"),
        ('next = "b"', 'next = "B"', "no queue 'B'; did you mean 'b'"),
        ('next = "b"', "next = { a = 0.6, b = 0.6 }", "sums to 1.2"),
        ('name = "b"', 'name = "a"', "2 queues are named 'a'"),
        ('"A"\nservice_rate', '"a"\nservice_rate', "differ only in case"),
        ('"average"', '"average"\nclock_rate = 2', "at least 5"),
        ("queueing-network", "queuing-network", "did you mean 'queueing-network'"),
    ],
)
def test_a_bad_file_names_its_field(tmp_path, old, new, message):
    path = tmp_path / "line.toml"
    path.write_text(FILE.replace(old, new))
    with pytest.raises(lpadp.InputError, match=f"line.toml: .*{message}"):
        lpadp.load(path)


def test_the_default_lps_policy_keeps_servers_working_and_so_stays_stable():
    model = lpadp.load("criss-cross-bm")
    estimate = lpadp.evaluate(model, lpadp.solve(model, "alp", prove=False).policy, 0.03)
    assert estimate.stable and estimate.mean < 1.2 * 2.829  # The published optimum.
