"""Time and peak memory of reading large CSV models: python benchmarks/reading.py [ROWS]."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ACTIONS, SUCCESSORS = 4, 5

READ = """
import resource, sys, time, lpadp, scipy.sparse
lpadp.TabularMDP(scipy.sparse.eye_array(1), [[0]], discount=0.5)  # Loads the compiled checks.
began = time.perf_counter()
lpadp.load(sys.argv[1], discount=0.9)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(f"{time.perf_counter() - began:.2f} s, peak {peak:.0f} MB")
"""


def write(path: Path, rows: int, own_names: bool, european: bool) -> None:
    rng, states = np.random.default_rng(0), rows // (ACTIONS * SUCCESSORS)
    with open(path, "w") as file:
        file.write("state,action,next_state,probability,cost\n".replace(",", ",;"[european]))
        for state in range(states):
            firsts = rng.integers(states, size=ACTIONS).tolist()
            costs = iter(rng.uniform(0, 100, ACTIONS * SUCCESSORS).tolist())
            text = "".join(
                f"s{state},a{action + own_names * ACTIONS * state},s{(first + step) % states},"
                f"{1 / SUCCESSORS},{next(costs):.4f}\n"
                for action, first in enumerate(firsts)
                for step in range(SUCCESSORS)
            )
            file.write(text.replace(",", ";").replace(".", ",") if european else text)


def main(rows: int) -> None:
    cases = {
        "shared action names": (False, False),
        "each state's own action names": (True, False),
        "semicolons and decimal commas": (False, True),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.csv"
        for name, form in cases.items():
            write(path, rows, *form)
            result = subprocess.check_output([sys.executable, "-c", READ, path], text=True)
            print(f"{rows:,} rows, {path.stat().st_size >> 20} MB, {name}: {result}", end="")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2_000_000)
