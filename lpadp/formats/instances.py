"""Loading a model from a file or by name, and instance files in TOML."""

import os
import re
import tomllib
from collections.abc import Mapping
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lpadp.formats.changes import (
    CRITERION_KEYS,
    BadKey,
    Changes,
    Overrides,
    Template,
    as_number,
    changed,
    same_ending,
    split_criterion,
)
from lpadp.mdp.criterion import Criterion
from lpadp.runtime.errors import InputError, suggestion
from lpadp.runtime.files import check_size, reading
from lpadp.runtime.input_files import note_input

if TYPE_CHECKING:
    from lpadp.mdp.model import Model

MAX_BYTES = 16 << 20
MAX_TABLE_BYTES = 2 << 30
_TABLE_SUFFIXES = (".npz", ".csv", ".tsv", ".txt")


def _bundled_paths() -> dict[str, Path]:
    paths = Path(str(resources.files("lpadp.instances"))).glob("*.toml")

    def natural(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(9), path.stem)

    return {path.stem: path for path in sorted(paths, key=natural)}


def bundled() -> dict[str, str]:
    """The names that `load` knows, each with its description."""
    return {name: _read(path)["description"] for name, path in _bundled_paths().items()}


def _read(path: Path) -> dict[str, Any]:
    check_size(path, MAX_BYTES)
    text = path.read_text(encoding="utf-8-sig")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Quoting the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1][:80] if place else None
        quoted = f": {line!r}" if line else ""
        raise InputError(f"this is not valid TOML: {error}{quoted}") from None


def _locate(source: str | os.PathLike[str]) -> Path:
    path, names = Path(source), _bundled_paths()
    if isinstance(source, str) and source.casefold() in names:
        return names[source.casefold()]
    if os.path.exists(path):
        return path
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"{path}: no such file")
    raise InputError(
        f"no file or bundled instance is named {str(source)!r}; {suggestion(str(source), names)}"
    )


def locate(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The file that `load` would read, and the name in `file.py:name`."""
    named = re.fullmatch(r"(.+\.py):(\w+)", os.fspath(source))
    if named and not os.path.exists(source):
        return _locate(named[1]), named[2]
    return _locate(source), None


def _build(path: Path, file: dict[str, Any], changes: Changes, overrides: Overrides) -> "Model":
    from lpadp.formats.schema import COMMON_KEYS, Instance

    fields = changed(file, changes)
    common = {key: fields.pop(key) for key in COMMON_KEYS if key in fields}
    families = metadata.entry_points(group="lpadp.families")
    known = sorted(families.names)
    if "model" not in common:
        raise BadKey(f"the key 'model' is missing at the top; {suggestion('', known)}")
    family = str(common["model"]).casefold()
    if family not in known:
        raise BadKey(f"unknown model {common['model']!r}; {suggestion(family, known)}")
    stated = {key: common[key] for key in overrides if key in common}
    for key in CRITERION_KEYS & stated.keys():
        as_number(key, stated[key])
    instance = Instance(fields, path, Criterion.keywords_after(stated, overrides))
    try:
        model: Model = families[family].load()(instance)
    except BadKey:
        for key in changes.keys() - file.keys():
            if whole := same_ending(file, key):
                raise BadKey(f"unknown key {key!r}; did you mean {whole!r}?") from None
        raise
    return model


def _read_tabular(path: Path, overrides: Overrides) -> "Model":
    """Each reader is imported when it is needed, to keep the others out of the start-up."""
    if path.suffix.casefold() == ".npz":
        from lpadp.formats.archive import read_archive

        return read_archive(path, overrides)
    from lpadp.formats.transition_csv import read_table

    check_size(path, MAX_TABLE_BYTES)
    return read_table(path, overrides)


def _file_template(path: Path, overrides: Overrides) -> Template:
    suffix = path.suffix.casefold()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("this is a workbook; save its sheet as CSV UTF-8")
    is_table = suffix in _TABLE_SUFFIXES
    file = {} if is_table else _read(path)
    named = [path.parent / text for text in file.values() if isinstance(text, str)]
    read_each_time = [path] if is_table else list(filter(os.path.isfile, named))
    times = list(map(os.path.getmtime, read_each_time))
    for each in read_each_time:
        note_input(each)

    def build(changes: Changes) -> "Model":
        for each, time in zip(read_each_time, times, strict=True):
            if os.path.getmtime(each) != time:
                raise InputError(f"{each} has changed while in use; run this again")
        own, criterion = split_criterion(changes, overrides, () if is_table else None)
        model = _read_tabular(path, criterion) if is_table else _build(path, file, own, criterion)
        model.name = path.stem
        return model

    return build


def template(source: str | os.PathLike[str], overrides: Overrides) -> Template:
    """Read a file once, for building its model with any changes."""
    path, name = locate(source)
    note_input(path)
    with reading(source):
        if path.suffix != ".py":
            return _file_template(path, overrides)
        from lpadp.formats.scripts import script_template

        return script_template(path, name, overrides)


def load(
    source: str | os.PathLike[str],
    *,
    discount: float | None = None,
    horizon: int | None = None,
    criterion: str | None = None,
    changes: Changes | None = None,
) -> "Model":
    """A bundled instance by name, or a TOML, CSV, .npz or .py file. Only a .py file is run.

    `discount`, `horizon` and `criterion` override its criterion. `changes` gives other numbers,
    by keys such as "queues.q1.capacity", or by the arguments of a .py file's function.
    """
    if not isinstance(changes, Mapping | None):
        raise InputError(f"changes must be a dict of numbers by key, not {changes!r}")
    build = template(source, {"discount": discount, "horizon": horizon, "criterion": criterion})
    with reading(source):
        return build({key: as_number(key, value) for key, value in (changes or {}).items()})
