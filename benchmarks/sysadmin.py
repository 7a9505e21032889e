"""The approximate LP by variable elimination, on one-way SysAdmin rings.

python benchmarks/sysadmin.py growth|steadying|policies [--machines N ...]
"""

import argparse

import networkx as nx
import numpy as np

import lpadp
from lpadp.alp import Elimination
from lpadp.models import SysAdmin


def ring(machines, **criterion):
    return SysAdmin(nx.cycle_graph(machines, nx.DiGraph), **criterion)


def growth(sizes):
    """How the time grows, with one column for each machine."""
    for criterion in ("discounted", "average"):
        seconds = []
        for machines in sizes:
            model = ring(machines, criterion=criterion)
            solution = lpadp.solve_alp(model, model.basis())
            seconds.append(solution.seconds)
            print(
                f"{criterion}, {machines} machines: {solution.status}, {solution.iterations} "
                f"rounds, {solution.seconds:.2f} s, bound {solution.bound:.1f}",
                flush=True,
            )
        if len(sizes) > 1:
            print(f"time ~ machines^{np.polyfit(np.log(sizes), np.log(seconds), 1)[0]:.1f}")


def steadying(sizes):
    """The rounds that smoothing and perturbation save, with columns for the links too."""
    for model in map(ring, sizes):
        for smoothing, perturbation in [(0, 0), (0.8, 0), (0, 3), (0.5, 3), (0.8, 3), (0.95, 3)]:
            oracle = Elimination(model, smoothing, perturbation)
            solution = lpadp.solve_alp(model, model.basis(links=True), oracle=oracle)
            print(
                f"{model.dimension} machines, {smoothing=}, {perturbation=}: "
                f"{solution.iterations} rounds, objective {solution.objective:.4f}",
                flush=True,
            )


def policies(sizes):
    """What the default solve's policy earns, beside its bound and the heuristics."""
    for model in map(ring, sizes):
        solution = lpadp.solve_alp(model)
        named = {"greedy": solution.policy, **model.heuristics()}
        earned = [f"{name} {lpadp.evaluate(model, policy)}" for name, policy in named.items()]
        print(f"{model.dimension} machines: bound {solution.bound:.1f}", *earned, sep=", ")


def main():
    studies = {growth: [25, 50, 100, 200], steadying: [60], policies: [10, 25, 200]}
    by_name = {study.__name__: study for study in studies}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=by_name)
    parser.add_argument("--machines", type=int, nargs="+")
    arguments = parser.parse_args()
    warm_up = ring(20)
    lpadp.solve_alp(warm_up, warm_up.basis())
    study = by_name[arguments.study]
    study(arguments.machines or studies[study])


if __name__ == "__main__":
    main()
