"""What the benchmarks share."""

import time


def best_time(work, repeats=5):
    """The least time of several calls, and the last result."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - began)
    return min(times), result
