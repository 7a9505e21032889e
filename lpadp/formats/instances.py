"""Loading a model from a file or by name, and instance files in TOML."""

import os
import re
import tomllib
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lpadp.mdp.criterion import Criterion
from lpadp.mdp.errors import InputError, TooLargeError, suggestion

if TYPE_CHECKING:
    from lpadp.mdp.model import Model

MAX_BYTES = 16 << 20
MAX_TABLE_BYTES = 2 << 30


def _bundled_paths() -> dict[str, Path]:
    paths = Path(str(resources.files("lpadp.instances"))).glob("*.toml")

    def natural(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(9), path.stem)

    return {path.stem: path for path in sorted(paths, key=natural)}


def bundled() -> dict[str, str]:
    """The names that `load` knows, each with its description."""
    return {name: _read(path)["description"] for name, path in _bundled_paths().items()}


def _read(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Quoting the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1][:80] if place else None
        raise InputError(f"this is not valid TOML: {error}" + f": {line!r}" * bool(line)) from None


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


def _run_script(path: Path, name: str | None, overrides: dict[str, Any]) -> "Model":
    from lpadp.formats import scripts
    from lpadp.mdp.model import Model

    with scripts.as_script(path):
        found = scripts.find_model(path, name)
        model = found if isinstance(found, Model) else scripts.call_factory(found, {})
    return model.with_criterion(**overrides)


def _build(path: Path, overrides: dict[str, Any]) -> "Model":
    from lpadp.formats.schema import COMMON_KEYS, Instance

    fields = _read(path)
    common = {key: fields.pop(key) for key in COMMON_KEYS if key in fields}
    families = metadata.entry_points(group="lpadp.families")
    known = sorted(families.names)
    if "model" not in common:
        raise InputError(f"the key 'model' is missing at the top; {suggestion('', known)}")
    family = str(common["model"]).casefold()
    if family not in known:
        raise InputError(f"unknown model {common['model']!r}; {suggestion(family, known)}")
    stated = {key: common[key] for key in overrides if key in common}
    instance = Instance(fields, path, Criterion.keywords_after(stated, overrides))
    model: Model = families[family].load()(instance)
    return model


def _check_size(path: Path, most_bytes: int) -> None:
    if path.stat().st_size > most_bytes:
        raise TooLargeError(f"a file of this kind may have at most {most_bytes >> 20:,} MB")


def _read_any(path: Path, overrides: dict[str, Any]) -> "Model":
    """Each reader is imported when it is needed, to keep the others out of the start-up."""
    suffix = path.suffix.casefold()
    if suffix == ".npz":
        from lpadp.formats.archive import read_archive

        return read_archive(path, overrides)
    if suffix in (".csv", ".tsv", ".txt"):
        from lpadp.formats.table import read_table

        _check_size(path, MAX_TABLE_BYTES)
        return read_table(path, overrides)
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError("this is a workbook; save its sheet as CSV UTF-8")
    _check_size(path, MAX_BYTES)
    return _build(path, overrides)


def load(
    source: str | os.PathLike[str],
    *,
    discount: float | None = None,
    horizon: int | None = None,
    criterion: str | None = None,
) -> "Model":
    """A bundled instance by name, or a TOML, CSV, .npz or .py file. Only a .py file is run.

    Keywords override its criterion.
    """
    path, name = locate(source)
    overrides = {"discount": discount, "horizon": horizon, "criterion": criterion}
    is_script = path.suffix == ".py"
    try:
        model = _run_script(path, name, overrides) if is_script else _read_any(path, overrides)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: this is not UTF-8 text; save the file as UTF-8") from None
    except InputError as error:
        raise type(error)(f"{source}: {error}") from error.__cause__
    if not is_script or model.name == "model":
        model.name = path.stem
    return model
