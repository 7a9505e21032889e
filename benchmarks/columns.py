"""Chosen basis functions against the full quartic basis, with half as many columns.

python benchmarks/columns.py [--seeds N] [--only TEXT]
"""

import argparse
import statistics
import tempfile
from importlib import resources
from pathlib import Path

import lpadp


def capped(name, capacity, **criterion):
    source = (resources.files("lpadp.instances") / f"{name}.toml").read_text()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capped.toml")
        path.write_text(source.replace("[[queues]]", f"[[queues]]\ncapacity = {capacity}"))
        return lpadp.load(path, **criterion)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    models = {
        "four-queue, discounted": capped("four-queue", 15, discount=0.99),
        "criss-cross-bm, discounted": capped("criss-cross-bm", 20, discount=0.99),
        "criss-cross-bm, average": capped("criss-cross-bm", 20),
        "lost-sales-2, average": lpadp.load("lost-sales-2"),
    }
    for name, model in models.items():
        if arguments.only not in name:
            continue
        quartic = lpadp.solve_alp(model, lpadp.basis.Polynomial(4), states="all")
        half = len(quartic.weights) // 2
        runs = [
            lpadp.solve_alp(model, columns=half, states="all", seed=seed)
            for seed in range(arguments.seeds)
        ]
        print(
            f"{name}: {len(quartic.weights)} columns give {quartic.objective:.6g};",
            f"{half} give {', '.join(f'{run.objective:.6g}' for run in runs)};",
            f"median {statistics.median(run.seconds for run in runs):.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
