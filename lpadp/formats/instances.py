"""Instance files in TOML, and the bundled ones."""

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


def _bundled_paths() -> dict[str, Path]:
    paths = Path(str(resources.files("lpadp.instances"))).glob("*.toml")

    def natural(path: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(9), path.stem)

    return {path.stem: path for path in sorted(paths, key=natural)}


def bundled() -> dict[str, str]:
    """The names that `load` knows, each with its description."""
    return {name: _read(path)["description"] for name, path in _bundled_paths().items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise TooLargeError(f"an instance file may have at most {MAX_BYTES >> 20} MB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise InputError("this is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"this is not valid TOML: {error}") from None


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
    keywords = {key: value for key, value in overrides.items() if value is not None}
    if stated := {key: common[key] for key in overrides if key in common}:
        keywords = Criterion.of(**stated).overridden(**overrides).keywords()
    model: Model = families[family].load()(Instance(fields, path, keywords))
    model.name = path.stem
    return model


def load(
    source: str | os.PathLike[str],
    *,
    discount: float | None = None,
    horizon: int | None = None,
    criterion: str | None = None,
) -> "Model":
    """A bundled instance by name, or a file. The keywords override its criterion."""
    path = _locate(source)
    try:
        return _build(path, {"discount": discount, "horizon": horizon, "criterion": criterion})
    except InputError as error:
        raise type(error)(f"{source}: {error}") from None
