"""Run the benchmarks, and write their figures into docs/benchmarks.md.

The page states each method. This replaces what lies between a section's two comments there.
"""

import argparse
import contextlib
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from lpadp.runtime.files import replacing

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
LIBRARIES = ("lpadp", "numpy", "scipy", "numba", "highspy")


@dataclass(frozen=True)
class Section:
    script: str
    """A file in this folder, with its arguments."""
    cap: float
    """In seconds, for each run of the script."""
    peers: tuple[str, ...] = ()
    """Other packages whose versions matter."""
    settings: tuple[str, ...] = ("",)
    """The script runs once with each, as NAME=value in its environment."""
    is_long: bool = False
    prints_markdown: bool = False


def _exact(options, cap, is_long=False):
    return Section(f"exact.py {options}", cap, ("quantecon",), is_long=is_long)


SECTIONS = {
    "alp": Section("alp_speed.py four eight", 150),
    "alp-cubic": Section("alp_speed.py eight-cubic", 300, is_long=True),
    "alp-scale": Section("alp_scale.py", 90),
    "simulation": Section("simulation_speed.py", 90, ("simpy", "ciw")),
    "exact": _exact("--states 1e4 1e5 --give-up 4 --memory", 180),
    "exact-small": _exact("--problems dense random --states 10 100 1000 --discounts 0.99", 60),
    "exact-million": _exact("--states 1e6 --give-up 2.5", 900, is_long=True),
    "exact-large": Section("exact_models.py four-queue", 300, is_long=True),
    "aggregation": Section("aggregation_speed.py", 60, settings=("", "NUMBA_NUM_THREADS=1")),
    "reading": Section("reading.py", 90),
    "start-up": Section("start_up.py", 120, ("quantecon",)),
    "cluster": Section("cluster.py", 240, ("distributed",)),
    "interrupts": Section("interrupts.py", 600),
    "interfaces": Section("interfaces.py", 3600, prints_markdown=True),
}


def machine(peers):
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):  # On Linux, `platform` does not know the model.
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    versions = ", ".join(f"{name} {version(name)}" for name in (*LIBRARIES, *peers))
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}. Python {platform.python_version()}, {versions}."
    )


def output_of(command, setting, cap):
    """At the cap or on Ctrl-C, the script's own workers and subprocesses end with it."""
    environment = os.environ | dict(each.split("=") for each in setting.split())
    with subprocess.Popen(
        [sys.executable, *shlex.split(command)],
        cwd=ROOT,
        env=environment | {"PYTHONIOENCODING": "utf-8"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(timeout=cap)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return output.strip("\n")


def measured(section):
    parts, command = [], f"benchmarks/{section.script}"
    for setting in section.settings:
        output = output_of(command, setting, section.cap)
        parts.append("`" + f"{setting} python {command}`".strip())
        parts.append(output if section.prints_markdown else f"```output\n{output}\n```")
    return "\n\n".join([*parts, machine(section.peers)])


def record(name, figures):
    first, last = f"<!-- measured: {name} -->\n", f"\n<!-- end: {name} -->"
    before, rest = PAGE.read_text(encoding="utf-8").split(first)
    _, after = rest.split(last)
    with replacing(PAGE, text=True) as file:
        file.write(before + first + figures + last + after)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SECTION", help="run these alone")
    parser.add_argument("--all", action="store_true", help="run the long sections too")
    parser.add_argument("--skip", nargs="+", default=[], choices=SECTIONS, metavar="SECTION")
    parser.add_argument("--list", action="store_true", help="name the sections, and run nothing")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.names if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]!r}; use one of {', '.join(SECTIONS)}")
    if given.list:
        for name, each in SECTIONS.items():
            print(f"{name:15}{'long' * each.is_long:5}at most {each.cap:4} s  {each.script}")
        return 0
    usual = [name for name, each in SECTIONS.items() if given.all or not each.is_long]
    failed = False
    for name in given.names or usual:
        if name in given.skip:
            continue
        began = time.perf_counter()
        try:
            record(name, measured(SECTIONS[name]))
            print(f"{name}: measured in {time.perf_counter() - began:.0f} s", flush=True)
        except subprocess.SubprocessError as error:
            print(f"{name} keeps its old figures: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
