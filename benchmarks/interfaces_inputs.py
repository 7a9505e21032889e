"""Generated inputs for interfaces.py. Imports are late, so that a row pays only for its own."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import lpadp

_file_numbers = itertools.count()


def new_file(suffix):
    return f"{next(_file_numbers)}{suffix}"


def arrays(states, actions=4):
    """P and costs. Each action leads to three states near a shifted one, on a ring."""
    import scipy.sparse

    rng, rows = np.random.default_rng(81), states * actions
    centres = np.arange(rows) // actions + rng.integers(-40, 40, rows)
    targets = (centres[:, None] + [0, 2, 7]) % states
    chances = rng.dirichlet([2, 2, 2], rows)
    parts = chances.ravel(), targets.ravel(), np.arange(0, 3 * rows + 1, 3)
    wave = 2 + np.sin(np.arange(states) / 50)
    costs = wave[:, None] + rng.random((states, actions))
    return scipy.sparse.csr_array(parts, (rows, states)), costs


def table(states, actions=4, **criterion):
    return lpadp.TabularMDP(*arrays(states, actions), **criterion or {"discount": 0.9})


def solved(states, actions=4, **criterion):
    return lpadp.solve_exact(table(states, actions, **criterion))


def groups(states):
    return lpadp.aggregation.Hard(np.arange(states) // 10)


def transitions(states):
    P, costs = arrays(states)
    rows = np.repeat(np.arange(P.shape[0]), 3)
    columns = rows // 4, rows % 4, P.indices, P.data, costs.ravel()[rows].round(2)
    return zip(*(column.tolist() for column in columns), strict=True)


def written(suffix, lines):
    Path(path := new_file(suffix)).write_text("\n".join(lines))
    return path


def table_csv(states):
    lines = (f"bin {s},move {a},bin {n},{p:.7f},{c}" for s, a, n, p, c in transitions(states))
    return written(".csv", ["state,action,next_state,probability,cost", *lines])


def table_npz(states):
    lpadp.save_model(table(states), path := new_file(".npz"))
    return path


def saved(solution):
    solution.save(path := new_file(".npz"))
    return path


def environment(states):
    P = {state: {action: [] for action in range(4)} for state in range(states)}
    for state, action, after, chance, cost in transitions(states):
        P[state][action].append((chance, after, -cost, False))
    return SimpleNamespace(P=P)


def roads(nodes):
    import networkx

    graph = networkx.DiGraph()
    for node, jump in itertools.product(range(nodes), (1, 5, 23)):
        graph.add_edge(node, (node + jump) % nodes, weight=1 + node * jump % 7, probability=0.9)
    return graph


def ring(nodes):
    import networkx

    return networkx.cycle_graph(nodes)


def star(nodes):
    import networkx

    return networkx.star_graph(nodes - 1)


def queues(count=4, **first):
    """A line through two servers in the order A B B A, with rework at its end."""
    line = [
        {"name": f"q{i}", "server": "ABBA"[i % 4], "service_rate": count * (0.7 + 0.1 * (i % 3))}
        | {"next": {f"q{i + 1}": 0.9} if i + 1 < count else {"q1": 0.1}}
        for i in range(count)
    ]
    line[0] |= {"arrival_rate": 1.0, **first}
    return line


def network(states=None):
    """Four queues: unbounded, or with about this many states."""
    if states is None:
        return lpadp.models.QueueingNetwork(queues())
    sides = max(states // 1000 - 1, 1), 9, 9, 9
    bounded = [queue | {"capacity": side} for queue, side in zip(queues(), sides, strict=True)]
    return lpadp.models.QueueingNetwork(bounded, discount=0.95)


def network_toml(count=4):
    lines = ['model = "queueing-network"']
    for queue in queues(count):
        ((after, chance),) = queue.pop("next").items()
        lines += ["[[queues]]", f"next = {{ {after} = {chance} }}"]
        lines += [f"{key} = {value!r}" for key, value in queue.items()]
    return written(".toml", lines)


def lengths(count):
    return np.random.default_rng(82).geometric(0.25, (count, 4)) - 1


def fitted(samples=500):
    return lpadp.solve_alp(network(), lpadp.basis.Polynomial(2), lengths(samples), discount=0.95)


def rule(model):
    return model.heuristics()["c-mu"]


def reservoir(states):
    """Plain functions: a water level, a season of ten, and three releases."""
    top = states // 10 - 1

    def outcomes(state, release):
        level, season = state
        cost = (season % 3 - release) ** 2 + level / top
        levels = (min(max(level + rain - 2 * release, 0), top) for rain in (0, 1, top // 7))
        return [(1 / 3, (after, (season + 1) % 10), cost) for after in levels]

    return lpadp.MDP(lambda state: range(3), outcomes, (0, 0), discount=0.9)


def kiln():
    def step(state, fuel, rng):
        heat = 0.8 * state[0] + fuel + rng.normal()
        return (heat,), (heat - 4) ** 2 + fuel

    return lpadp.Simulator(lambda state: range(3), step, (0.0,), horizon=10)


def shelves(count):
    import pyomo.environ as pyo

    def step(m):
        m.stock = pyo.Var(range(count), domain=pyo.Integers, bounds=(0, 6))
        m.order = pyo.Var(range(count), domain=pyo.Integers, bounds=(0, 6))
        m.room = pyo.Constraint(range(count), rule=lambda m, i: m.stock[i] + m.order[i] <= 6)
        outcomes = []
        for sold in (1, 3):
            left = [lpadp.positive_part(m.stock[i] + m.order[i] - sold) for i in range(count)]
            outcomes.append((0.5, left, pyo.quicksum(left)))
        return lpadp.Step(m.stock, m.order, outcomes)

    return step


def pumps(count):
    wear, new = [[0.85, 0.15], [0, 1]], lpadp.Local([], [1, 0])
    return (
        [lpadp.Local([c], wear) for c in range(count)],
        [lpadp.Local([c, c + 1], [[0, 1], [1, 5]]) for c in range(count - 1)],
        {-1: lpadp.Action(), **{c: lpadp.Action({c: new}) for c in range(count)}},
    )


def railway(periods):
    """Capacities, incidence, fares and chances for every trip along a line of four legs."""
    trips = list(itertools.combinations(range(5), 2))
    uses = [[int(start <= leg < end) for start, end in trips] for leg in range(4)]
    fares = [25 * (end - start) ** 0.8 + 7 * start for start, end in trips]
    return [12] * 4, uses, fares, np.full((periods, 10), min(0.09, 4 / periods))


def desk_toml():
    lines = ['model = "controlled-queue"', "discount = 0.9", "arrival_probability = 0.3"]
    lines += ["service_probabilities = [0.25, 0.45, 0.65]", "service_costs = [0, 2, 7]"]
    return written(".toml", [*lines, "capacity = 60"])


def swept(points):
    return lpadp.sweep(desk_toml(), {"holding_cost": range(1, points + 1)})


def validated(states):
    model = table(states)
    return lpadp.validate(model, lpadp.solve_aggregate(model, groups(states)))
