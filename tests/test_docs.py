"""The examples in the docs run, in order. A page's blocks share a namespace and a folder."""

import ast
import re
import runpy
import shlex
import shutil
import tomllib
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer
from typer.testing import CliRunner

import lpadp
from lpadp.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.(?:toml|csv|py|txt))\n")
NOT_RUN = re.compile(r"python3 -m venv |(\S+/)?pip install |\. \.venv/bin/activate$|dask ")
"""Installing, and starting a cluster."""
BENCHMARK = re.compile(r"(?:\w+=\w+ )*python (benchmarks/\w+\.py)")
QUICK = {"--time-limit": "2", "--precision": "0.05"}
"""Added to each command that takes them, in place of its own."""

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_lpadp(name, *arguments):
    command = typer.main.get_command(app).commands[name]
    if "--scheduler" in arguments:  # The address is not ours, so only the options are checked.
        command.make_context(name, list(arguments))
        return
    known = {option for parameter in command.params for option in parameter.opts}
    limits = [f"{option}={value}" for option, value in QUICK.items() if option in known]
    result = CliRunner().invoke(app, [name, *arguments, *limits], catch_exceptions=False)
    assert result.exit_code == 0, f"lpadp {name} {shlex.join(arguments)}\n{result.output}"
    assert result.stdout.strip() or "--out" in arguments
    for option, path in pairwise(arguments):
        if option in ("--out", "--policy-out", "--report", "--plot"):
            assert Path(path).stat().st_size > 0


def run_shell(code):
    for line in code.replace("\\\n", " ").splitlines():
        for step in line.split(" && "):
            words = shlex.split(step, comments=True)
            if words[0] in ("lpadp", ".venv/bin/lpadp"):
                run_lpadp(*words[1:])
            elif script := BENCHMARK.match(step):
                assert (ROOT / script[1]).exists()
            else:
                is_this_suite = step.startswith(".venv/bin/python -m pytest")
                assert is_this_suite or NOT_RUN.match(step), f"no test runs: {step}"


def install(project, monkeypatch):
    """What `pip install -e .` leaves: the folder on the path, and the package's entry points."""
    metadata = Path(f"{project['name']}-{project['version']}.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(Path.cwd())


@each_page
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    namespace = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if name := FILE_NAME.match(code):
            Path(name[1]).write_text(code, encoding="utf-8")
            if name[1] == "pyproject.toml":
                install(tomllib.loads(code)["project"], monkeypatch)
            elif language in ("toml", "python"):
                lpadp.load(name[1])
        elif language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        elif language in ("sh", ""):
            run_shell(code)
        else:
            assert (page.name, language) == ("benchmarks.md", "output"), f"no test runs:\n{code}"


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """Each local link's file and anchor."""
    found = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub("`[^`]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each_page
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs" / "make_api.py"))


def test_the_api_reference_is_current(reference):
    written = reference["PAGE"].read_text(encoding="utf-8")
    assert written == reference["page"](), "run: python docs/make_api.py"


def test_every_public_name_has_a_docstring(reference):
    entries = [entry for found in reference["entries"]().values() for entry in found]
    bare = [entry.name for entry in entries if not entry.text]
    bare += [f"{entry.name}.{m.name}" for entry in entries for m in entry.members if not m.text]
    assert bare == []


def test_the_families_may_import_exactly_the_documented_packages(reference):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    contracts = settings["tool"]["importlinter"]["contracts"]
    (contract,) = (each for each in contracts if each.get("id") == "families")
    allowed = {each.split(" -> ")[1] for each in contract["allowed_imports"]}
    above_the_families = {"lpadp.models", "lpadp.report"}
    assert {"lpadp", *allowed} == set(reference["MODULES"]) - above_the_families


def test_the_page_on_extending_imports_only_documented_names(reference):
    text = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    code = "\n".join(code for language, code in BLOCK.findall(text) if language == "python")
    imports = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith("lpadp")]
    assert ours
    for node in ours:
        assert node.module in reference["MODULES"]
        assert {each.name for each in node.names} <= set(import_module(node.module).__all__)


def test_the_page_on_extending_has_every_hook_and_every_declaration():
    named = set(re.findall(r"`(\w+)", prose(ROOT / "docs" / "extending.md")))
    hooks = {name for name in vars(lpadp.mdp.Hooks) if not name.startswith("_")}
    assert (hooks | lpadp.Model.__annotations__.keys()) - named == set()


@pytest.mark.parametrize(
    ("path", "public"),
    [
        ("mdp.box:Box", "lpadp"),
        ("mdp.criterion:Criterion", "lpadp"),
        ("mdp.events:Event", "lpadp"),
        ("mdp.events:EventModel", "lpadp"),
        ("mdp.events:Option", "lpadp"),
        ("mdp.records:Dynamics", "lpadp.mdp"),
        ("mdp.storing:Stored", "lpadp.mdp"),
        ("formats.schema:Instance", "lpadp.formats"),
        ("improvement.hints:Hints", "lpadp.improvement"),
        ("report.sweeps:plot_sweep", "lpadp.report"),
    ],
)
def test_a_path_in_a_released_manual_leads_to_the_public_name(path, public):
    assert resolve_name(f"lpadp.{path}") is resolve_name(f"{public}:{path.split(':')[1]}")
