import copy
import json
import math
import tomllib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpadp
from lpadp.mdp.digest import model_digest

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=120)
FILES = {
    "queues": """model = "queueing-network"
discount = 0.9
clock_rate = 9.0
queues = [
  {name = "a.1", server = "A", arrival_rate = 0.3, service_rate = 2.0, next = "b", capacity = 5},
  {name = "b", server = "B", service_rate = 1.5, holding_cost = 2, next = {c = 0.5}},
  {name = "c", server = "A", service_rate = 2.5},
]""",
    "one-queue": """model = "controlled-queue"
horizon = 4
arrival_probability = 0.2
service_probabilities = [0.2, 0.4]
service_costs = [0.5, 4]
capacity = 9""",
    "sales": """model = "lost-sales"
lead_time = 2
holding_cost = 1
penalty = 9
max_order = 8
demand = {distribution = "poisson", mean = 5}""",
    "seats": """model = "network-revenue"
periods = 12
seats = {north = 2, west = 3}
itineraries = [{legs = ["north", "west"], fare = 70, requests = [1.0, 2.5]}]""",
    "machines": """model = "sysadmin"
topology = "grid"
machines = 4
columns = 2
failure = 0.1
reboot_cost = 0.5
rewards = [1, 2, 3, 4]""",
}
NEVER_A_NUMBER = [math.nan, math.inf, -math.inf, True, False, "many", "0,5", "", "nan", {"a": 1}]
ODD = [-1, 0, 0.5, 1e-320, 1e18, 1e308, 2**63, 10**400, "3", [], [[1]], [1, "a"], {}, "a\0b"]


def toml(value, top=False):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()]
        return "\n".join(pairs) if top else f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def cells(node):
    for index in node if isinstance(node, dict) else range(len(node)):
        yield node, index
        if isinstance(node[index], (dict, list)):
            yield from cells(node[index])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("instances") / "mine.toml"

    def load(text, **options):
        path.write_text(text, encoding="utf-8")
        return lpadp.load(path, **options)

    return load


def damaged(name, values):
    """Each file that has one cell replaced, with what the cell held."""
    fields = tomllib.loads(FILES[name])
    for node, index in list(cells(fields)):
        held = node[index]
        for value in values:
            node[index] = copy.deepcopy(value)
            yield held, toml(fields, top=True)
        node[index] = held


@pytest.mark.parametrize("name", FILES)
def test_what_is_no_finite_number_is_never_read_as_one(name, load):
    load(FILES[name])
    for held, text in damaged(name, NEVER_A_NUMBER):
        if isinstance(held, (int, float)):
            with pytest.raises(lpadp.InputError, match=r"mine\.toml"):
                load(text)
                pytest.fail(text)


@pytest.mark.parametrize("name", FILES)
def test_any_value_in_any_place_gives_a_model_or_a_message(name, load):
    faults = []
    for _, text in damaged(name, [*ODD, True, math.nan]):
        try:
            load(text)
        except lpadp.InputError as error:
            assert "mine.toml" in str(error)
        except Exception as error:
            faults.append(f"{error!r} from {text}")
    assert faults == []


@SEEDED
@given(st.sampled_from(list(FILES.values())), st.data())
def test_damaged_text_gives_a_model_or_a_message(load, text, data):
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 12))
    pieces = ["", "\n", "[", "[" * 2000, "=", ",", "9" * 5000, "\0", "\n[t]\n", text]
    text = text[:start] + data.draw(st.sampled_from(pieces)) + text[start + length :]
    try:
        model = load(text)
    except lpadp.InputError as error:
        assert "mine.toml" in str(error)
    else:
        assert model_digest(model) == model_digest(load(toml(tomllib.loads(text), top=True)))


@pytest.mark.parametrize(
    ("name", "changes", "old", "new"),
    [
        ("queues", {"queues.a.1.capacity": 7}, "capacity = 5", "capacity = 7"),
        ("queues", {"queues.c.capacity": np.int64(7)}, "2.5}", "2.5, capacity = 7}"),
        ("queues", {"queues.a.1.next.b": 0.25}, '"b", cap', "{b = 0.25}, cap"),
        ("queues", {"queues.b.next.a.1": 0.25}, "c = 0.5", 'c = 0.5, "a.1" = 0.25'),
        ("queues", {"queues.c.next.b": 0.25}, "2.5}", "2.5, next = {b = 0.25}}"),
        ("queues", {"discount": 0.5}, "0.9", "0.5"),
        ("one-queue", {"service_costs.*": 2}, "0.5, 4", "2, 2"),
        ("one-queue", {"service_costs.2": 2}, "0.5, 4", "0.5, 2"),
        ("sales", {"demand.mean": 3}, "mean = 5", "mean = 3"),
        ("sales", {"horizon": 3}, "penalty", "horizon = 3\npenalty"),
        ("seats", {"seats.west": 1}, "west = 3", "west = 1"),
        ("seats", {"itineraries.1.requests.2": 1}, "2.5", "1"),
        ("machines", {"contagion": 0.5}, "failure", "contagion = 0.5\nfailure"),
    ],
)
def test_a_change_equals_an_edit_of_the_file(name, changes, old, new, load):
    edited = model_digest(load(FILES[name].replace(old, new)))
    assert model_digest(load(FILES[name], changes=changes)) == edited
    assert model_digest(load(FILES[name])) != edited


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("queues", {"queues.d.service_rate": 1}, "no 'd' there; did you mean 'queues.c.service_r"),
        ("queues", {"queues.c.capcity": 1}, "did you mean 'capacity'"),
        ("queues", {"queues.c.server": 1}, "not one number"),
        ("queues", {"queues.b.next.d": 0.1}, "did you mean 'queues.b.next.c'"),
        ("queues", {"queues.*.capacity": 1, "queues.c.capacity": 2}, "the same number"),
        ("queues", {"clock_rate.x": 1}, "did you mean 'clock_rate'"),
        ("seats", {"seats.nort": 1}, "did you mean 'seats.north'"),
        ("one-queue", {"service_costs.0": 1}, "no '0' there"),
        ("sales", {"demnd.mean": 1}, "did you mean 'demand.mean'"),
        ("sales", {"penalty": math.nan}, "finite number"),
        ("sales", {"penalty": True}, "finite number"),
        ("sales", {"lead_time": 2.5}, "lead_time is 2.5"),
    ],
)
def test_a_bad_change_is_named(name, changes, message, load):
    with pytest.raises(lpadp.InputError, match=message):
        load(FILES[name], changes=changes)
