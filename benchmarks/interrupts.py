"""How long Ctrl-C and time limits take to stop each method and command.

    python benchmarks/interrupts.py [WORD...]    # only the cases whose names hold a word

The first table runs each method under a time limit with a fast timer, whose handler runs where a
KeyboardInterrupt could be raised. The longest gap between its calls is the longest that Ctrl-C
can go unheard. The second sends SIGINT to commands, and times them from then to their exit.
CPU seconds, of all threads, still mean something on a busy machine. Linux only.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import lpadp

LIMIT = 1.0


def solving(instance, method, load=None, **options):
    def prepared():
        model = lpadp.load(instance, **(load or {}))
        return lambda: lpadp.solve(model, method, time_limit=LIMIT, prove=False, **options).status

    return prepared


def proving(instance):
    model = lpadp.load(instance)
    return lambda: lpadp.bound(model, time_limit=LIMIT).status


def exactly(box, load=None, **options):
    model = lpadp.load("four-queue", **(load or {}))
    return lambda: lpadp.solve_exact(model, box=box, time_limit=LIMIT, **options).status


DISCOUNTED = {"discount": 0.99}
METHODS = {
    "auto": solving("eight-queue", "auto"),
    "exact, growing boxes": solving("four-queue", "exact"),
    "exact, 2.8 million states": lambda: exactly(40),
    "exact, horizon": lambda: exactly(30, {"horizon": 50}),
    "exact, stored matrix": lambda: exactly(30, DISCOUNTED, method="mpi"),
    "exact, LP": lambda: exactly(12, DISCOUNTED, method="lp"),
    "exact, lost sales": solving("lost-sales-6", "exact"),
    "alp, 10 million samples": solving("four-queue", "alp", samples=10**7),
    "alp, large basis": solving("reentrant-21", "alp"),
    "alp, columns": solving("four-queue", "alp", columns=40, samples=10**6),
    "alp, oracle": solving("sysadmin-grid-24", "alp"),
    "aggregation": solving("four-queue", "aggregation"),
    "bellman": solving("four-queue", "bellman", samples=10**6),
    "improvement": solving("reentrant-21", "improvement"),
    "direct search": solving("four-queue", "direct-search"),
    "learning, api-lstd": solving("four-queue", "api-lstd", DISCOUNTED),
    "learning, q-learning": solving("single-queue", "q-learning"),
    "revenue": solving("airline", "auto"),
    "queueing bound": lambda: proving("eight-queue"),
}
FILES = ["--out", "plan.npz", "--report", "page.html"]
COMMANDS = {
    "solve, importing": (0.3, "solve", "four-queue", *FILES),
    "solve, compiling": (2.0, "solve", "four-queue", *FILES),
    "solve, searching": (3.0, "solve", "eight-queue", "--time-limit=60", *FILES),
    "solve, evaluating": (3.0, "solve", "four-queue", "--method=alp", "--precision=1e-4", *FILES),
    "compare": (2.5, "compare", "eight-queue", "improvement", "aggregation", "--time-limit=60"),
    "validate": (3.0, "validate", "four-queue"),
    "sweep": (2.5, "sweep", "four-queue", "--vary=discount=0.9,0.99", "--time-limit=60"),
}


def longest_gap(work):
    """The work's result, and its longest stretch with no signal handled, with where it ended."""
    last, longest, place = time.process_time(), 0.0, ""

    def tick(number, frame):
        nonlocal last, longest, place
        if (gap := time.process_time() - last) > longest:
            ours = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame)]
            names = [f"{Path(name).name}:{line}" for name, line in ours if "lpadp" in name]
            longest, place = gap, " < ".join(names[:3])
        last = time.process_time()

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        result = work()
    except lpadp.SolveError:
        result = "no policy"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return result, longest, place


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def interrupted(name, after, *arguments):
    """Send SIGINT once the command has used `after` CPU seconds."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        cold = {"NUMBA_CACHE_DIR": f"{folder}/cache"} if "compiling" in name else {}
        process = subprocess.Popen(
            [sys.executable, "-m", "lpadp", *arguments, "--json"],
            cwd=folder,
            env=os.environ | cold,
            stdout=output,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while (used := cpu_seconds(process)) < after:
            if process.poll() is not None:
                return "ended before the signal"
            time.sleep(0.01)
        began = time.perf_counter()
        os.kill(process.pid, signal.SIGINT)
        _, ending, usage = os.wait4(process.pid, 0)
        waited, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(ending)
        output.seek(0)
        status = json.loads(output.read() or "{}").get("status", "")
        files = " ".join(sorted(each.name for each in Path(folder).iterdir() if each.is_file()))
        cpu = usage.ru_utime + usage.ru_stime - used
        return f"{waited:8.2f}{cpu:8.2f}{process.returncode:6}  {status:12}{files}"


def wanted(cases):
    words = sys.argv[1:] or [""]
    return {name: case for name, case in cases.items() if any(word in name for word in words)}


def main():
    print(f"{f'with a limit of {LIMIT:g} s':28}{'took':>8}{'CPU':>8}{'unheard':>9}  status")
    for name, prepared in wanted(METHODS).items():
        work = prepared()
        began, used = time.perf_counter(), time.process_time()
        status, gap, place = longest_gap(work)
        took, cpu = time.perf_counter() - began, time.process_time() - used
        where = place * (gap > 0.3)
        print(f"{name:28}{took:8.2f}{cpu:8.2f}{gap:9.2f}  {status:12}{where}", flush=True)
    print(f"\n{'after SIGINT':28}{'took':>8}{'CPU':>8}{'exit':>6}  {'status':12}files")
    for name, case in wanted(COMMANDS).items():
        print(f"{name:28}{interrupted(name, *case)}", flush=True)


if __name__ == "__main__":
    main()
