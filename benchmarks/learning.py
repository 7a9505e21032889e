"""The figures of docs/learning.md: python benchmarks/learning.py PART [SECONDS] [METHOD...]."""

import itertools
import sys
import time

import numpy as np

import lpadp
from lpadp import learning
from lpadp.models.examples import AmericanPut, BloodManagement
from lpadp.simulation.estimate import half_width

METHODS = [
    *("avi", "q-learning", "sarsa", "api-td", "api-lstd", "api-lspe"),
    *("actor-critic", "policy-gradient", "rollout"),
]


def random_arrays(seed, successors, states=50, actions=5):
    rng = np.random.default_rng(seed)
    P = np.zeros((states, actions, states))
    for row in P.reshape(-1, states):
        row[rng.choice(states, successors, replace=False)] = rng.dirichlet(np.ones(successors))
    return P, rng.random((states, actions))


def gaps(seconds, methods):
    """The share of the gap between the random and the optimal policy that each method closes."""
    cases = [(50, {"discount": 0.9}), (3, {"discount": 0.99}), (2, {"discount": 0.95})]
    cases += [(3, {"criterion": "average"}), (3, {"horizon": 10})]
    print("successors, criterion:", cases)
    for method in methods:
        shares = []
        for seed, (successors, criterion) in enumerate(cases):
            model = lpadp.TabularMDP(*random_arrays(seed, successors), **criterion)
            policies = lpadp.solve(model, method, time_limit=seconds), lpadp.solve_exact(model)
            found, best = (lpadp.evaluate_exact(model, each.policy).mean for each in policies)
            chance = lpadp.evaluate_exact(model, lpadp.RandomPolicy(model)).mean
            shares.append(f"{(chance - found) / (chance - best):7.1%}")
        print(f"{method:16}", *shares, flush=True)


def table(seconds, methods):
    """Every method at equal time, measured on fresh random numbers."""
    for name in ("four-queue", "lost-sales-4"):
        model = lpadp.load(name)
        for method in methods:
            lpadp.solve(model, method, time_limit=0.01, prove=False)  # It compiles.
            began = time.process_time()
            try:
                solution = lpadp.solve(model, method, time_limit=seconds, prove=False)
            except learning.DivergenceError as error:
                print(f"{name:13} {method:16} {error}")
                continue
            used = time.process_time() - began
            cost = lpadp.evaluate(model, solution.policy, 0.02, seed=1, time_limit=20)
            print(
                f"{name:13} {method:16} {cost}  ({used:.1f} s of CPU)",
                *solution.describe()[:2],
                flush=True,
            )


def speed(seconds, methods):
    """Q-learning's updates per second, against pymdptoolbox's on the same arrays."""
    import mdptoolbox.mdp

    for successors in (50, 3):
        P, rewards = random_arrays(0, successors)
        model = lpadp.TabularMDP(P, rewards=rewards, discount=0.95)
        learning.q_learning(model, iterations=1)
        ours = learning.q_learning(model, time_limit=seconds)
        theirs = mdptoolbox.mdp.QLearning(P.transpose(1, 0, 2).copy(), rewards, 0.95, 50_000)
        began = time.perf_counter()
        theirs.run()
        rates = ours.curve[-1].steps / ours.seconds, 50_000 / (time.perf_counter() - began)
        print(f"{successors} successors:", *map(round, rates), f"{rates[0] / rates[1]:.0f} times")


def put(seconds, methods):
    """Against the finite-difference values of Longstaff and Schwartz (2001), table 1."""
    published = iter([4.478, 4.840, 7.101, 8.508, 2.314, 2.885, 5.312, 6.920])
    for spot, volatility, years in itertools.product((36, 40), (0.2, 0.4), (1, 2)):
        model, wanted = AmericanPut(spot, volatility, years), next(published)
        price = model.price(model.fit())
        print(spot, volatility, years, price, wanted, f"{price.mean / wanted - 1:+.2%}", flush=True)


def blood(seconds, methods, paths=300):
    """Both policies and the perfect-information LP, on the same fresh paths."""
    model, rng = BloodManagement(), np.random.default_rng(1)
    solution = lpadp.solve(model, "separable")
    arrivals = np.array([model.noise(rng, paths, t) for t in range(model.horizon)])
    totals = {"foresight": [model.perfect_information(arrivals[:-1, n]) for n in range(paths)]}
    for name, policy in {**model.heuristics(), "learned": solution.policy}.items():
        states, totals[name] = np.tile(model.start, (paths, 1)), 0
        for t, noise in enumerate(arrivals):
            states, rewards = model.step(states, policy(states, t), noise, t)
            totals[name] += rewards
    for name, each in totals.items():
        print(f"{name:10} {np.mean(each):.0f} ± {half_width(np.array(each)):.0f}")
    gain, gap = (totals[name] - totals["myopic"] for name in ("learned", "foresight"))
    share = gain.mean() / gap.mean()
    print(f"closed {share:.1%} ± {half_width(gain - share * gap) / gap.mean():.1%}", solution)


if __name__ == "__main__":
    part, seconds, *methods = [*sys.argv[1:], "10"] if len(sys.argv) == 2 else sys.argv[1:]
    globals()[part](float(seconds), methods or METHODS)
