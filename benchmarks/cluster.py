"""One machine against a local Dask cluster, on the same work: the overhead, and the bytes sent.

python benchmarks/cluster.py

Both use the same cores, so the difference in time is the cluster's overhead, less what it gains
on a model in Python, which one process runs on one core.
"""

import logging
import sys
import time
from collections import Counter
from pathlib import Path

from distributed import Client, LocalCluster

import lpadp
from lpadp.alp import Geometric
from lpadp.basis import Polynomial
from lpadp.runtime.executors import DaskEngine
from lpadp.runtime.threads import core_count
from lpadp.runtime.workers import Workers

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
traffic = Counter()


def count_traffic():
    keep, submit, answers = DaskEngine.keep, DaskEngine.submit, Workers._answers

    def counted_keep(self, parcel):
        traffic["once"] += len(parcel.data)
        return keep(self, parcel)

    def counted_submit(self, function, data, *others):
        traffic["out"] += len(data) if others else 0
        return submit(self, function, data, *others)

    def counted_answers(self, *arguments):
        found = answers(self, *arguments)
        traffic.update(rounds=1, back=sum(map(len, found)))
        return found

    DaskEngine.keep, DaskEngine.submit = counted_keep, counted_submit
    Workers._answers = counted_answers


def simulation(scale, executor):
    model = lpadp.load("eight-queue")
    limits = {"precision": 1e-6, "max_steps": int(8e7 * scale), "executor": executor}
    return lpadp.evaluate(model, model.heuristics()["fifo"], **limits)


def python_model(scale, executor):
    from machine_repair import workshop

    model = workshop(5 if scale == 1 else 2)
    return lpadp.evaluate(model, lpadp.RandomPolicy(model), exact=False, executor=executor)


def scan(scale, executor):
    options = {"samples": int(1e6 * scale), "discount": 0.995, "executor": executor}
    solution = lpadp.solve_alp(lpadp.load("eight-queue"), Polynomial(2), Geometric(0.95), **options)
    return solution.weights.tolist()


def race(scale, executor):
    routes = {"exclude": ["exact", "alp", "aggregation"], "prove": False}
    solution = lpadp.solve(lpadp.load("eight-queue"), executor=executor, **routes)
    return [attempt.figure for attempt in solution.attempts]


def timed(work, executor):
    began = time.perf_counter()
    result = work(1, executor)
    return time.perf_counter() - began, result


if __name__ == "__main__":
    count_traffic()
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
    with (
        LocalCluster(n_workers=core_count(), threads_per_worker=1, **local) as cluster,
        Client(cluster) as client,
    ):
        print(f"{core_count()} cores, and as many workers. Bytes out and back are for each round.")
        print(f"{'':13}{'alone':>8}{'cluster':>9}{'rounds':>8}{'once':>12}{'out':>9}{'back':>11}")
        for work in (simulation, python_model, scan, race):
            for executor in (None, client) * (work is not race):
                work(0.02, executor)  # Load the kernels.
            alone, expected = timed(work, None)
            traffic.clear()
            shared, found = timed(work, client)
            rounds = traffic["rounds"]
            print(
                f"{work.__name__:13}{alone:6.2f} s{shared:7.2f} s{rounds:8}{traffic['once']:12,}"
                f"{traffic['out'] // rounds:9,}{traffic['back'] // rounds:11,}",
                " equal" if found == expected else " DIFFERENT",
            )
