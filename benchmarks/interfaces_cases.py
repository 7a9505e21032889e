"""The rows of interfaces.py. A case makes its input for a size n, and returns the call to time."""

import io
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import interfaces_inputs as make
import numpy as np
from interfaces_inputs import new_file as new

import lpadp


class Case(NamedTuple):
    inputs: str
    sizes: tuple[int, ...]
    prepare: Callable


CASES = {}
TABLE, NETWORK = "table of {} states", "4 queues, {} states"


def case(name, inputs, sizes, prepare):
    """`sizes` are small and usual, or none. What follows a comma in `name` tells rows apart."""
    CASES[name] = Case(inputs, (*sizes, 10 * sizes[1]) if sizes else (0,), prepare)


def call(name, inputs, sizes, arguments, then=None, **keywords):
    """Time the public function on `arguments(n)`, and `then(its result, n)` if the work is lazy."""

    def prepare(n):
        work = partial(attrgetter(name.partition(",")[0])(lpadp), *arguments(n), **keywords)
        return work if then is None else lambda: then(work(), n)

    case(name, inputs, sizes, prepare)


def method(name, inputs, sizes, solution, arguments):
    bound = attrgetter(name.partition(",")[0])
    case(f"Solution.{name}", inputs, sizes, lambda n: partial(bound(solution(n)), *arguments(n)))


def plot(name, inputs, sizes, subject):
    def draw(function, shown):
        from matplotlib.figure import Figure

        function(shown, (figure := Figure()).add_subplot())
        figure.savefig(io.BytesIO())

    def prepare(n):
        return partial(draw, getattr(lpadp.report, name), subject(n))

    case(f"report.{name}", f"{inputs}, to PNG", sizes, prepare)


def learner(name, usual, arguments=lambda: [make.table(500)], inputs="table of 500 states"):
    def prepare(n):
        return partial(getattr(lpadp.learning, name), *arguments(), iterations=n)

    case(f"learning.{name}", inputs + ", {} iterations", (1, usual), prepare)


def command(name, inputs, sizes, line):
    def run(words):
        from lpadp.cli import main

        sys.argv = words
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise

    words = f"lpadp {name.partition(',')[0]}"
    case(f"lpadp {name}", inputs, sizes, lambda n: partial(run, f"{words} {line(n)}".split()))


def decide(policy, n):
    return policy(make.lengths(n))


def ruled():
    return (model := make.network()), make.rule(model)


def with_value():
    return (solution := make.fitted()).model, solution.value


def with_policy(solution):
    return solution.model, solution.policy


def on_states(n):
    return make.network(), lpadp.basis.Polynomial(2), make.lengths(n)


def grouped(n):
    return make.table(n), make.groups(n)


def aggregated(n):
    return lpadp.solve_aggregate(*grouped(n))


def simulation(n):
    return partial(lpadp.evaluate, *ruled(), 1e-6, max_steps=n)


def rivals(n):
    model = make.table(200)
    policies = {f"plan {i}": lpadp.RandomPolicy(model, i) for i in range(n)}
    return model, policies, 0.05


def cycling(n):
    """A model whose states are alike in each of 50 places on a ring."""
    import scipy.sparse

    P = scipy.sparse.csr_array((np.ones(n), (np.arange(n) + 1) % n, np.arange(n + 1)))
    return [lpadp.TabularMDP(P, (np.arange(n) % 50 == 0)[:, None] * 1.0, discount=0.9)]


def prices(n):
    paths = np.exp(np.random.default_rng(83).normal(0, 0.05, (n, 20)).cumsum(axis=1))
    return paths, np.maximum(1 - paths, 0)


def states_csv(n):
    return make.written(".csv", ["q0,q1,q2,q3", *(",".join(map(str, x)) for x in make.lengths(n))])


# fmt: off
# Models and files
call("TabularMDP", TABLE + ", 4 actions", (100, 100_000), make.arrays, discount=0.9)
case("MDP", "two functions", (), lambda n: partial(make.reservoir, 1000))
case("Simulator", "two functions", (), lambda n: make.kiln)
call("FactoredModel", "{} pumps", (5, 200), make.pumps, discount=0.9)
call("PyomoMDP", "{} products", (2, 30), lambda n: [make.shelves(n), (0,) * n], discount=0.9)
call("positive_part", "a number", (), lambda n: [-1.5])
call("models.QueueingNetwork", "{} queues", (4, 20), lambda n: [make.queues(n)])
call("models.ControlledQueue", "{} speeds", (3, 300),
     lambda n: [0.3, np.linspace(0.1, 0.7, n).tolist(), list(range(n))], discount=0.9)
case("models.LostSales", "lead time 2, mean demand {}", (2, 20), lambda n: partial(
     lpadp.models.LostSales, 2, penalty=7, demand={"distribution": "poisson", "mean": n}))
call("models.NetworkRevenue", "10 trips, {} periods", (20, 1000), make.railway)
call("models.SysAdmin", "ring of {}", (5, 200), lambda n: [make.ring(n)], discount=0.9)
call("bundled", "none", (), lambda n: [])
call("load, CSV", TABLE, (100, 5000), lambda n: [make.table_csv(n)], discount=0.9)
call("load, npz", TABLE, (100, 100_000), lambda n: [make.table_npz(n)])
call("load, TOML", "{} queues", (4, 20), lambda n: [make.network_toml(n)])
call("save_model", TABLE, (100, 30_000), lambda n: [make.table(n), new(".npz")])
call("from_graph", "{} nodes", (100, 5000), lambda n: [make.roads(n), 0])
case("from_graph, hub", "a star of {} nodes", (100, 500),
     lambda n: partial(lpadp.from_graph, make.star(n), 1))
call("from_gymnasium", TABLE, (100, 3000), lambda n: [make.environment(n)], discount=0.9)
call("check_model", "functions, {} states", (100, 5000), lambda n: [make.reservoir(n), None, n])
call("truncated", NETWORK, (2000, 100_000), lambda n: [make.network(), [n // 1000 - 1, 9, 9, 9]])

# Solving
call("solve", TABLE, (100, 100_000), lambda n: [make.table(n)])
case("solve, network", "4 queues, a limit of {} tenths of a second", (1, 3),
     lambda n: partial(lpadp.solve, make.network(), time_limit=n / 10))
case("solve, revenue", "10 trips, {} periods", (10, 500),
     lambda n: partial(lpadp.solve, lpadp.models.NetworkRevenue(*make.railway(n)), "affine"))
call("solve_exact, network", NETWORK, (2000, 50_000), lambda n: [make.network(n)])
call("solve_exact, average", TABLE, (100, 10_000), lambda n: [make.table(n, criterion="average")])
call("solve_exact, actions", "200 states, {} actions", (4, 2000), lambda n: [make.table(200, n)])
call("solve_exact, horizon", "200 states, {} periods", (5, 5000),
     lambda n: [make.table(200, horizon=n)])
call("solve_exact, graph", "{} nodes", (100, 10_000),
     lambda n: [lpadp.from_graph(make.roads(n), 0)])
call("solve_exact, functions", "{} states", (100, 5000), lambda n: [make.reservoir(n)])
call("solve_alp", NETWORK, (500, 100_000), on_states, discount=0.95)
call("solve_alp, table", TABLE, (100, 20_000), lambda n: [make.table(n)])
call("solve_alp, horizon", "200 states, {} periods", (2, 5), lambda n: [make.table(200, horizon=n)])
call("solve_alp, factored", "{} pumps", (4, 10),
     lambda n: [lpadp.FactoredModel(*make.pumps(n), discount=0.9)])
call("solve_bellman", NETWORK, (500, 10_000), on_states, discount=0.95, max_iterations=10)
call("solve_aggregate", TABLE + ", in tens", (100, 20_000), grouped)
call("solve_aggregate, grid", "4 queues, {} nodes", (250, 2500), lambda n: [
     make.network(), lpadp.aggregation.Grid([range(n // 125), *[[0, 1, 3, 7, 15]] * 3])],
     discount=0.95)
call("aggregation.reduce", TABLE + ", in tens", (100, 100_000), grouped)
call("aggregation.error_bound", TABLE, (100, 20_000), lambda n: [aggregated(n)])
call("aggregation.bisimulation", "ring of {} states", (100, 200_000), cycling)
call("bound", "4 queues", (), lambda n: [make.network()], time_limit=1)
case("improve", "4 queues, a limit of {} tenths of a second", (1, 3),
     lambda n: partial(lpadp.improve, make.network(), time_limit=n / 10))
case("direct_search", "4 queues, up to {} trials", (1, 2),
     lambda n: partial(lpadp.direct_search, make.network(), max_trials=n))

# Policies and their measurement
call("basis.linear_value", NETWORK, (10, 300_000),
     lambda n: [lpadp.basis.Polynomial(2), np.ones(15), 4], decide)
call("greedy", NETWORK, (10, 300_000), lambda n: with_value(), decide)
call("lookahead", NETWORK, (10, 10_000), lambda n: with_value(), decide)
call("rollout", NETWORK, (2, 500), lambda n: ruled(), decide, steps=50)
case("evaluate", "4 queues, {} steps", (100_000, 10_000_000), simulation)
case("evaluate, simulator", "{} steps", (1000, 10_000), lambda n: partial(
     lpadp.evaluate, make.kiln(), lambda x, t=0: np.ones(len(x), int), 1e-6, max_steps=n))
call("evaluate_exact", TABLE, (100, 30_000), lambda n: with_policy(make.solved(n)))
call("compare", "200 states, {} policies", (2, 30), rivals)
call("validate", TABLE, (100, 10_000), lambda n: [(plan := aggregated(n)).model, plan])
call("validate, horizon", "200 states, {} periods", (5, 300),
     lambda n: [(plan := make.solved(200, horizon=n)).model, plan])
call("sweep", "61 states, {} points", (2, 30),
     lambda n: [make.desk_toml(), {"holding_cost": range(1, n + 1)}])

# Solutions
method("value", NETWORK, (10, 300_000), lambda n: make.fitted(), lambda n: [make.lengths(n)])
method("policy", NETWORK, (10, 300_000), lambda n: make.fitted(), lambda n: [make.lengths(n)])
method("action_values", NETWORK, (10, 100_000), lambda n: make.fitted(),
       lambda n: [make.lengths(n)])
method("to_frame", TABLE, (100, 50_000), make.solved, lambda n: [])
method("for_model", TABLE, (100, 50_000), make.solved, lambda n: [make.table(n)])
method("save", TABLE, (100, 50_000), make.solved, lambda n: [new(".npz")])
call("load_solution", TABLE, (100, 50_000), lambda n: [make.saved(make.solved(n))])
call("policy_table", NETWORK, (2000, 100_000), lambda n: [lpadp.solve_exact(make.network(n))])
call("write_policy", TABLE, (100, 50_000), lambda n: [make.solved(n), new(".csv")])
call("write_policy, horizon", "200 states, {} periods", (5, 1000),
     lambda n: [make.solved(200, horizon=n), new(".csv")])

# Learning
for each, iterations in {"q_learning": 30, "sarsa": 30, "value_iteration": 3}.items():
    learner(each, iterations)
for each in ("policy_iteration", "rollout_iteration", "actor_critic", "policy_gradient"):
    learner(each, 2)
learner("fit_policy", 3, lambda: with_policy(make.solved(500)))
call("learning.gradient", "100 states, {} runs", (10, 500),
     lambda n: [lpadp.learning.SoftPolicy(make.table(100, horizon=20)), n])
call("learning.fit_stopping", "{} paths of 20 dates", (100, 20_000), prices)
call("learning.max_bias", "{} estimates", (3, 1000), lambda n: [np.linspace(0, 1, n), np.ones(n)])
call("learning.finite_horizon", TABLE, (100, 30_000), lambda n: [make.table(n), 10])
call("learning.receding_horizon", "1000 states, {} decisions", (2, 50),
     lambda n: [make.table(1000), 10], lambda policy, n: policy(np.arange(n)))
for each in ("constant", "harmonic", "polynomial", "boltzmann", "epsilon_greedy",
             "interval_estimation", "perturbed"):
    call(f"learning.{each}", "a number", (), lambda n: [0.75])

# Reports
plot("plot_convergence", TABLE, (100, 10_000), make.solved)
plot("plot_errors", TABLE, (100, 10_000), make.validated)
plot("plot_network", "{} queues", (4, 8), lambda n: lpadp.models.QueueingNetwork(make.queues(n)))
plot("plot_policies", "{} policies", (2, 5), lambda n: lpadp.compare(*rivals(n)))
plot("plot_regions", NETWORK, (2000, 20_000), lambda n: lpadp.solve_exact(make.network(n)))
plot("plot_sweep", "{} points", (2, 20), make.swept)
plot("plot_values", TABLE, (100, 10_000), make.solved)
call("write_report", TABLE, (100, 10_000), lambda n: [new(".html"), make.solved(n)])

# Commands
command("list", "none", (), lambda n: "")
command("solve, CSV", TABLE, (100, 5000),
        lambda n: f"{make.table_csv(n)} --discount 0.9 --policy-out {new('.csv')}")
command("solve, network", "4 queues, a limit of {} tenths of a second", (5, 10),
        lambda n: f"{make.network_toml()} --time-limit {n / 10} --precision 0.05")
command("compare", TABLE, (100, 10_000), lambda n: f"{make.table_npz(n)} exact alp")
command("validate", TABLE, (100, 10_000), lambda n: make.table_npz(n))
command("sweep", "61 states, {} points", (2, 30),
        lambda n: f"{make.desk_toml()} --vary holding_cost=1:{n} --out {new('.csv')}")
command("decide", NETWORK, (10, 10_000),
        lambda n: f"{make.saved(make.fitted())} --states {states_csv(n)} --out {new('.csv')}")
command("decide, JSON", NETWORK, (10, 10_000),
        lambda n: f"{make.saved(make.fitted())} --states {states_csv(n)} --json")
