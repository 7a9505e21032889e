"""A warm `lpadp solve` of a small CSV, beside importing QuantEcon and solving the same problem.

python benchmarks/start_up.py [RUNS]
"""

import json
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

STATES, ACTIONS, SUCCESSORS, DISCOUNT = 20, 3, 4, 0.95

PEER = f"""
import sys
import numpy as np
from quantecon.markov import DiscreteDP
rows = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
state, action, after = rows[:, :3].T.astype(int)
P, rewards = np.zeros(({STATES}, {ACTIONS}, {STATES})), np.zeros(({STATES}, {ACTIONS}))
P[state, action, after] = rows[:, 3]
np.add.at(rewards, (state, action), rows[:, 3] * rows[:, 4])
print(DiscreteDP(rewards, P, {DISCOUNT}).solve().v[0])
"""


def write(path: Path) -> None:
    rng, lines = np.random.default_rng(0), ["state,action,next_state,probability,reward"]
    for state, action in np.ndindex(STATES, ACTIONS):
        targets = rng.choice(STATES, SUCCESSORS, replace=False)
        for after, chance in zip(targets, rng.dirichlet(np.ones(SUCCESSORS)), strict=True):
            lines.append(f"{state},{action},{after},{chance},{rng.random()}")
    path.write_text("\n".join(lines))


def run(command: list[str]) -> tuple[float, float, str]:
    """Seconds by the clock and of CPU, and the output."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def main(runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "model.csv")
        ours = [sys.executable, "-m", "lpadp", "solve", str(path), f"--discount={DISCOUNT}"]
        theirs = [sys.executable, "-c", PEER, str(path)]
        # These first runs also fill both caches of compiled code.
        value = json.loads(run([*ours, "--json"])[2])["policy_value"]["mean"]
        assert math.isclose(value, float(run(theirs)[2]), rel_tol=1e-6)
        pairs = [(run(ours), run(theirs)) for _ in range(runs)]
    print(f"median of {runs} runs   lpadp  QuantEcon  ratio")
    for column, name in enumerate(("seconds", "CPU seconds")):
        own, peer = (statistics.median(pair[side][column] for pair in pairs) for side in (0, 1))
        print(f"{name:<17} {own:7.3f} {peer:10.3f} {own / peer:6.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 9)
