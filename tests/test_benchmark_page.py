"""benchmarks/run.py, on stand-in scripts and a page of its own."""

import importlib.util
import re
from pathlib import Path

import pytest

PAGE = "".join(
    f"About {name}.\n<!-- measured: {name} -->\nold {name}\n<!-- end: {name} -->\n"
    for name in ("quick", "broken", "slow")
)


@pytest.fixture
def run():
    path = Path(__file__).parents[1] / "benchmarks" / "run.py"
    spec = importlib.util.spec_from_file_location("run", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def stand_in(run, tmp_path):
    (tmp_path / "benchmarks").mkdir()
    for name, code in {
        "quick": "import os, sys; print(sys.argv[1], '×', os.environ['SIZE'])",
        "broken": "print('half a table'); raise SystemExit(3)",
        "slow": "import time; time.sleep(600)",
    }.items():
        (tmp_path / "benchmarks" / f"{name}.py").write_text(code, encoding="utf-8")
    run.ROOT, run.PAGE = tmp_path, tmp_path / "page.md"
    run.PAGE.write_text(PAGE)
    run.SECTIONS = {
        "broken": run.Section("broken.py", 60, is_long=True),
        "slow": run.Section("slow.py", 0.1, is_long=True),
        "quick": run.Section("quick.py 6", 60, settings=("SIZE=7",)),
    }
    return run


def test_the_page_has_one_place_for_each_section(run):
    places = re.findall(r"<!-- (\w+): (\S+) -->", run.PAGE.read_text(encoding="utf-8"))
    assert places == [(edge, name) for name in run.SECTIONS for edge in ("measured", "end")]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [([], 0), (["quick"], 0), (["--all"], 1), (["--all", "--skip", "broken", "slow"], 0)],
)
def test_only_the_sections_that_finish_are_replaced(stand_in, arguments, code):
    assert stand_in.main(arguments) == code
    figures = "`SIZE=7 python benchmarks/quick.py 6`\n\n```output\n6 × 7\n```\n\n"
    expected = PAGE.replace("old quick", figures + stand_in.machine(()))
    assert stand_in.PAGE.read_text(encoding="utf-8") == expected
