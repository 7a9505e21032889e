"""Exact solves of the bundled networks, with their times and the process's peak memory.

python benchmarks/exact_models.py criss-cross
python benchmarks/exact_models.py four-queue --capacity 66
"""

import argparse
import resource

import lpadp

PUBLISHED = {"il": 0.671, "bl": 0.843, "im": 2.084, "bm": 2.829, "ih": 9.970, "bh": 15.228}
"""The optimal average costs in Dai and Gluzman (2022)."""


def criss_cross():
    for case, published in PUBLISHED.items():
        solution = lpadp.solve_exact(lpadp.load(f"criss-cross-{case}"))
        print(
            f"{case}: {solution.gain:.4f} against {published} "
            f"({solution.gain / published - 1:+.3%}) in {solution.seconds:.2f} s, "
            f"{solution.truncation}",
            flush=True,
        )


def four_queue(capacity):
    model = lpadp.truncated(lpadp.load("four-queue", discount=0.99), capacity)
    solution = lpadp.solve_exact(model, tol=1e-6)
    print(solution, *solution.describe(), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=["criss-cross", "four-queue"])
    parser.add_argument("--capacity", type=int, default=66)
    given = parser.parse_args()
    criss_cross() if given.network == "criss-cross" else four_queue(given.capacity)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
