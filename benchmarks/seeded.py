"""Record every method's seeded result and time, or set them beside an earlier record.

    python benchmarks/seeded.py before.json
    python benchmarks/seeded.py after.json --against before.json

No case has a time limit, so a change that only moves code leaves every digest as it was. A policy's
figure comes from the same seed in each record. Times are the best of two warm runs.
"""

import argparse
import hashlib
import json
from pathlib import Path

import numpy as np
from common import best_time

import lpadp

EXAMPLES = Path(__file__).parents[1] / "examples"
LEARNING = ("avi", "q-learning", "sarsa", "api-td", "api-lstd", "api-lspe", "actor-critic")
LEARNING += ("policy-gradient", "rollout")


def table(**criterion):
    rng = np.random.default_rng(0)
    chances, costs = rng.dirichlet(np.full(200, 0.05), (200, 4)), rng.uniform(1, 5, (200, 4))
    chances[-1], costs[-1] = np.eye(200)[-1 if criterion.get("criterion") == "total" else 0], 0
    return lpadp.TabularMDP(chances, costs, **criterion)


def shop(**criterion):
    def outcomes(state, tills):
        (queue,), served = state, 0.25 * tills
        moves = (0.3, min(queue + 1, 200)), (served, max(queue - 1, 0)), (0.7 - served, queue)
        return [(chance, (after,), queue + 3.0 * tills) for chance, after in moves]

    return lpadp.MDP(lambda state: range(3), outcomes, (0,), **criterion)


CRITERIA = {
    "discounted": {"discount": 0.95},
    "average": {"criterion": "average"},
    "horizon": {"horizon": 20},
}
SEARCH = {"exclude": ["exact", "alp", "aggregation"], "prove": False}
"""The rivals in a race run by the clock."""


def cases():
    """Each is a name, a model, a method and its options."""
    yield "table, total", table(criterion="total"), "exact", {}
    for name, criterion in CRITERIA.items():
        for method in "exact", "aggregation":
            yield f"table, {name}", table(**criterion), method, {}
        yield f"functions, {name}", shop(**criterion), "alp", {}
        yield f"functions, {name}", shop(**criterion), "exact", {}
        yield f"functions, {name}", shop(**criterion), "auto", SEARCH
    for method in LEARNING:
        yield "table, discounted", table(discount=0.95), method, {"iterations": 3}
    for method in "exact", "alp", "aggregation", "bellman":
        yield "criss-cross-bm", lpadp.load("criss-cross-bm"), method, {"prove": False}
    yield "criss-cross-bm", lpadp.load("criss-cross-bm"), "direct-search", {"max_trials": 5}
    for name in "four-queue", "reentrant-9", "lost-sales-6":
        yield name, lpadp.load(name), "auto", SEARCH
    for name in "hotel_admission", "machine_repair":
        yield name, lpadp.load(EXAMPLES / f"{name}.py"), "auto", SEARCH
    for name in "single-queue", "lost-sales-2", "sysadmin-ring-10", "airline":
        yield name, lpadp.load(name), "auto", {}
    for name in "eight-queue", "sysadmin-grid-24":
        yield name, lpadp.load(name), "alp", {}


def measured(model, method, options):
    seconds, solution = best_time(lambda: lpadp.solve(model, method, **options), repeats=2)
    estimate = lpadp.evaluate(model, solution.policy, seed=1, max_steps=1 << 27)
    start = model.start[None]
    result = solution.status, solution.bound, solution.policy(start).tolist(), estimate.mean
    digest = hashlib.sha256(repr(result).encode()).hexdigest()[:12]
    return {"seconds": seconds, "figure": str(estimate), "bound": solution.bound, "digest": digest}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier record")
    given = parser.parse_args()
    earlier, record = json.loads(given.against.read_text()) if given.against else {}, {}
    for name, model, method, options in cases():
        now = record[key := f"{name}, {method}"] = measured(model, method, options)
        line = f"{key:36}{now['seconds']:8.3f} s  {now['figure'][:22]:24}"
        if old := earlier.get(key):
            change = "same" if old["digest"] == now["digest"] else f"was {old['figure'][:22]}"
            line += f"{now['seconds'] / old['seconds']:5.2f} × the time, {change}"
        print(line.rstrip(), flush=True)
    given.out.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
