"""The time and peak memory of every public function and command, as a Markdown table.

python benchmarks/interfaces.py [--warm] [--cpu] [--cap SECONDS] [ROW ...]

Each row runs in a process of its own, on the inputs of interfaces_cases.py. ROW is a row's name,
or a pattern such as "learning.*". Memory is read from Linux's /proc.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import fnmatch
import gc
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from interfaces_cases import CASES

import lpadp

LEGEND = """
Times are in seconds{clock}. *First* is a new process up to its first result on the small input,
with the kernels on disk; imports and making the input count. *Cold* is the same with an empty
kernel cache. It is an estimate: *first*, plus the time that each kernel it loads took to compile
earlier in this run. For commands, a real run with an empty cache follows in brackets. *Small*,
*usual* and *10 ×* are later calls in that process, each on a new input. *Peak* is the process's
memory at 10 ×, with what the call added in brackets. *Growth* is 10 × over usual.
"""
COLUMNS = ["", "inputs: small, usual, 10 ×", "cold", "first", "small", "usual", "10 ×"]
COLUMNS += ["peak MB", "growth"]
SIZES = ("small", "usual", "large")
MODELS = ("FactoredModel", "MDP", "PyomoMDP", "Simulator", "TabularMDP")
SOLUTION = ("save", "value", "policy", "action_values", "to_frame", "for_model")
COLD_CAP = 240


def public_names():
    from lpadp.cli import app

    modules = {"": lpadp} | {
        f"{name}.": getattr(lpadp, name) for name in ("aggregation", "basis", "learning", "report")
    }
    functions = {}
    for prefix, module in modules.items():
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                functions.setdefault(function, prefix + name)
    classes = [name for name in lpadp.models.__all__ if name[0].isupper() and name != "Queue"]
    families = [f"models.{name}" for name in classes]
    commands = [f"lpadp {each.name or each.callback.__name__}" for each in app.registered_commands]
    methods = [f"Solution.{name}" for name in SOLUTION]
    return {*functions.values(), *MODELS, *families, *methods, *commands}


def kernels():
    """The signatures that this process loaded from the cache, and the seconds of those compiled."""
    loaded, compiled = [], {}
    numba = sys.modules.get("numba.core.dispatcher")
    for each in gc.get_objects() if numba else ():
        if issubclass(type(each), numba.Dispatcher) and each.stats.cache_path:
            for signature, result in each.overloads.items():
                key = f"{each.py_func.__module__}.{each.py_func.__qualname__}{signature}"
                if each.stats.cache_hits[signature]:
                    loaded.append(key)
                else:
                    passes = result.metadata["pipeline_times"]["nopython"].values()
                    compiled[key] = sum(map(sum, passes))
    return loaded, compiled


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def timed(work, clock, cap):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the call could hide in memory that was freed before it.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = megabytes("VmRSS")
    faulthandler.dump_traceback_later(cap, exit=True)
    began = clock()
    work()
    seconds = clock() - began
    faulthandler.cancel_dump_traceback_later()
    return {"seconds": seconds, "peak": (peak := megabytes("VmHWM")), "added": peak - before}


def child(options):
    """Print each figure as soon as it is known, since a call past its cap ends the process."""
    case, output = CASES[options.rows[0]], sys.stdout

    def tell(**figures):
        print(json.dumps(figures), file=output, flush=True)

    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        faulthandler.dump_traceback_later(COLD_CAP, exit=True)
        case.prepare(case.sizes[0])()
        first = time.process_time() if options.cpu else time.time() - options.began
        faulthandler.cancel_dump_traceback_later()
        loaded, compiled = kernels()
        tell(first=first, loaded=loaded, compiled=compiled)
        if compiled and not options.go_on:
            return
        clock = time.process_time if options.cpu else time.perf_counter
        for name, size in zip(SIZES, case.sizes, strict=False):
            tell(**{name: timed(case.prepare(size), clock, options.cap)})
        tell(compiled=kernels()[1])


def run(name, options, cache, go_on=False):
    """The figures from a new process. Unless told to go on, it stops if its first call compiled."""
    command = [sys.executable, Path(__file__).resolve(), name, f"--cap={options.cap}"]
    command += ["--cpu"] * options.cpu + ["--go-on"] * go_on
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, f"--began={time.time()}"],
            cwd=folder,
            env=os.environ | ({"NUMBA_CACHE_DIR": cache} if cache else {}),
            capture_output=True,
            text=True,
        )
    figures = {"compiled": {}, "failed": done.returncode and "Timeout (" not in done.stderr}
    if figures["failed"]:
        print(f"{name} failed:\n{done.stderr[-1500:]}", file=sys.stderr)
    for line in done.stdout.splitlines():
        figures |= json.loads(line)
    return figures


def shown(seconds):
    return "< 0.001" if seconds < 0.001 else f"{seconds:.3f}" if seconds < 1 else f"{seconds:.1f}"


def row(name, options, cache, compile_times):
    case = CASES[name]
    # Larger inputs, and runs that get further within a time limit, can reach more kernels.
    for go_on in (False, False, True, True):
        figures = run(name, options, cache, go_on)
        compile_times |= figures["compiled"]
        # A run that is cut off at its cap may have been compiling, and cannot say so.
        if not figures["compiled"] and (go_on or SIZES[len(case.sizes) - 1] in figures):
            break
    missing = "failed" if figures["failed"] else f"> {options.cap:g}"
    cold = first = "failed" if figures["failed"] else f"> {COLD_CAP}"
    if "first" in figures:
        first, cold = shown(figures["first"]), ""
    if "first" in figures and cache:
        cold = shown(figures["first"] + sum(compile_times.get(key, 0) for key in figures["loaded"]))
        if name.startswith("lpadp "):
            with tempfile.TemporaryDirectory() as empty:
                real = run(name, options, empty).get("first")
            cold += f" ({shown(real) if real else f'> {COLD_CAP}'})"
    sizes = SIZES[: len(case.sizes)]
    times = [shown(figures[size]["seconds"]) if size in figures else missing for size in sizes]
    last, usual = figures.get(sizes[-1]), figures.get("usual")
    peak = f"{last['peak']:.0f} ({last['added']:.0f})" if last else ""
    is_timed = last and usual and last["seconds"] > 0.001
    growth = f"{last['seconds'] / usual['seconds']:.1f}" if is_timed else ""
    inputs = case.inputs.format(", ".join(f"{size:_}".replace("_", " ") for size in case.sizes))
    cells = [f"`{name}`", inputs, cold, first, *times, *[""] * (3 - len(times)), peak, growth]
    print("|", " | ".join(cells), "|", flush=True)
    return not figures["failed"]


def main(options):
    if absent := public_names() - {name.partition(",")[0] for name in CASES}:
        sys.exit(f"these have no row: {', '.join(sorted(absent))}")
    names = []
    for pattern in options.rows or ["*"]:
        names += fnmatch.filter(CASES, pattern) or sys.exit(f"no row matches {pattern!r}")
    print("|", " | ".join(COLUMNS), "|\n|---|---|" + "--:|" * (len(COLUMNS) - 2))
    with tempfile.TemporaryDirectory() as folder:
        cache, compile_times = None if options.warm else folder, {}
        worked = [row(name, options, cache, compile_times) for name in dict.fromkeys(names)]
    print(
        LEGEND.format(clock=" of CPU, but compiling is timed by the clock" if options.cpu else "")
    )
    sys.exit(not all(worked))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*")
    parser.add_argument("--warm", action="store_true", help="use the usual cache; no cold column")
    parser.add_argument("--cpu", action="store_true", help="time calls by the processor")
    parser.add_argument("--cap", type=float, default=30, help="seconds by the clock for one call")
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    parser.add_argument("--go-on", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (child if options.began else main)(options)
